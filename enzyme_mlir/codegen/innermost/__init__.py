"""Rewrites of innermost loops, which clear the way for LLVM's vectorizer or stand in for it."""
