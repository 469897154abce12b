"""Trains a network of all five kernels to tell which of two words comes first in a text.

gather (embedding) -> conv -> tanh -> max pool -> dropout -> scatter (a mean for each class)
"""

import sys

import numpy as np

import enzyme_mlir
from enzyme_mlir import nn

BATCH, LENGTH, WORDS, DEPTH, FILTERS, CLASSES = 32, 12, 8, 4, 16, 2
STEPS, RATE = 300, 4.0

# A text is an image of one channel, with a row for each word. A filter spans two rows.
embed = nn.gather("embed", (WORDS, DEPTH), (BATCH, 1, LENGTH))
conv = nn.conv("conv", embed.shape, (FILTERS, 1, 2, DEPTH))
pool = nn.max_pool("pool", conv.shape, conv.shape[2:])
drop = nn.dropout("drop", (FILTERS, BATCH), 0.1)
vote = nn.scatter("vote", (CLASSES, BATCH), (FILTERS,), "mean")

EMBEDDED, TABLE, TEXTS = embed.types
MAPS, _, WEIGHTS = conv.types
POOLED, FEATURES = pool.types[0], drop.types[0]
SCORES, _, VOTERS = vote.types
FLAT = f"memref<{BATCH}x{FILTERS}xf32>"

SOURCE = f"""{embed}{conv}{pool}{drop}{vote}
func.func @loss(%table: {TABLE}, %w: {WEIGHTS}, %texts: {TEXTS}, %voters: {VOTERS},
                %targets: {SCORES}, %seed: i64) -> f32 {{
  %zero = arith.constant 0.0 : f32
  %embedded = memref.alloca() : {EMBEDDED}
  %maps = memref.alloca() : {MAPS}
  %pooled = memref.alloca() : {POOLED}
  %features = memref.alloca() : {FEATURES}
  %scores = memref.alloca() : {SCORES}

  {embed.call("%embedded", "%table", "%texts")}
  {conv.call("%maps", "%embedded", "%w")}
  linalg.tanh ins(%maps : {MAPS}) outs(%maps : {MAPS})
  {pool.call("%pooled", "%maps")}
  %flat = memref.collapse_shape %pooled [[0], [1, 2, 3]] : {POOLED} into {FLAT}
  linalg.transpose ins(%flat : {FLAT}) outs(%features : {FEATURES}) permutation = [1, 0]
  {drop.call("%features", "%features", "%seed")}
  linalg.fill ins(%zero : f32) outs(%scores : {SCORES})
  {vote.call("%scores", "%features", "%voters")}

  %sum = affine.for %class = 0 to {CLASSES} iter_args(%outer = %zero) -> f32 {{
    %row = affine.for %text = 0 to {BATCH} iter_args(%total = %outer) -> f32 {{
      %score = affine.load %scores[%class, %text] : {SCORES}
      %target = affine.load %targets[%class, %text] : {SCORES}
      %error = arith.subf %score, %target : f32
      %next = math.fma %error, %error, %total : f32
      affine.yield %next : f32
    }}
    affine.yield %row : f32
  }}
  %count = arith.constant {CLASSES * BATCH}.0 : f32
  %mean = arith.divf %sum, %count : f32
  return %mean : f32
}}

func.func @gradient(%table: {TABLE}, %dtable: {TABLE}, %w: {WEIGHTS}, %dw: {WEIGHTS},
                    %texts: {TEXTS}, %voters: {VOTERS}, %targets: {SCORES}, %seed: i64) -> f32 {{
  %one = arith.constant 1.0 : f32
  %loss = enzyme.autodiff @loss(%table, %dtable, %w, %dw, %texts, %voters, %targets, %seed, %one) {{
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>,
                #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_active>]
  }} : ({TABLE}, {TABLE}, {WEIGHTS}, {WEIGHTS}, {TEXTS}, {VOTERS}, {SCORES}, i64, f32) -> f32
  return %loss : f32
}}
"""


def make_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return texts of filler words that hold "0 1" or "1 0" somewhere, and one-hot targets."""
    texts = rng.integers(2, WORDS, (BATCH, 1, LENGTH))
    labels, places = rng.integers(CLASSES, size=BATCH), rng.integers(LENGTH - 1, size=BATCH)
    texts[range(BATCH), 0, places], texts[range(BATCH), 0, places + 1] = labels, 1 - labels
    return texts, np.equal.outer(range(CLASSES), labels).astype(np.float32)


def main() -> int:
    gradient, rng = enzyme_mlir.compile(SOURCE)["gradient"], np.random.default_rng(0)
    table = 0.5 * rng.standard_normal((WORDS, DEPTH), np.float32)
    w = 0.5 * rng.standard_normal((FILTERS, 1, 2, DEPTH), np.float32)
    voters, losses = np.arange(FILTERS) % CLASSES, []
    for step in range(STEPS):
        texts, targets = make_batch(rng)
        dtable, dw = np.zeros_like(table), np.zeros_like(w)
        losses.append(gradient(table, dtable, w, dw, texts, voters, targets, step))
        table -= RATE * dtable
        w -= RATE * dw
        if step % 50 == 0 or step == STEPS - 1:
            print(f"step {step:3}: loss {losses[-1]:.4f}")
    # The best constant guess has a loss of 0.25.
    return 0 if np.mean(losses[-20:]) < 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
