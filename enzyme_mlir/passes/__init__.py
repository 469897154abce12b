"""The passes: thin shells over the transforms, and pipelines that mix them with upstream's."""
