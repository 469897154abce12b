"""The search for ops by name, which MLIR's pattern driver does, against a plain walk."""

from mlir import ir

import enzyme_mlir
from enzyme_mlir.ir import rewrite, walk

SOURCE = """
func.func @f(%x: f64, %c: i1) -> f64 {
  %a = scf.if %c -> f64 {
    %s = math.sin %x : f64
    scf.yield %s : f64
  } else {
    %s = "my.op"() ({
      %t = math.sin %x : f64
      "my.end"(%t) : (f64) -> ()
    }, {}) : () -> f64
    scf.yield %s : f64
  }
  cf.br ^late
^dead:
  %d = math.cos %x : f64
  cf.br ^early(%d : f64)
^early(%y: f64):
  return %y : f64
^late:
  %b = math.sin %a : f64
  cf.br ^early(%b : f64)
}
"""


def test_every_op_is_found_in_order_once_unreachable_blocks_are_gone(monkeypatch):
    monkeypatch.setattr(walk, "_LONG", 0)
    module = enzyme_mlir.parse(SOURCE, allow_unregistered=True)
    root = module.operation
    assert walk.prefixed(root, "math.cos")
    rewrite.erase_unreachable_blocks(root)
    root.verify()
    ops = walk.nested(root, ir.WalkOrder.POST_ORDER)
    names = [op.name for op in ops]
    assert (names.count("math.sin"), names.count("math.cos")) == (3, 0)
    assert walk.named(root, *names) == ops
    assert walk.named(root, *names) == ops, "the first search is a plain walk"
    assert walk.named(root, "math.sin", "no.such_op") == walk.prefixed(root, "math.sin")
