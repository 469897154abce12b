"""Prints functions with many loops, with many accesses, and with deeply nested branches."""

START = """%own = memref.alloca() : memref<4xf64>
%c0 = arith.constant 0 : index
%c1 = arith.constant 1 : index
%first = memref.load %x[%c0] : memref<?xf64>"""
VECTOR = "vector<4xf64>"
STORE = "memref.store %first, %x[{}] : memref<?xf64>"
LOOP = f"scf.for %i = %c0 to %n step %c1 {{ {STORE.format('%i')} }}"
BODIES = {
    "loops": [LOOP] * 90 + [f"vector.store %v, %own[%c0] : memref<4xf64>, {VECTOR}"],
    "few_loops": [LOOP] * 70,
    "accesses": [STORE.format("%n")] * 3100,
    "branches": ["scf.if %c {"] * 20 + [STORE.format("%n")] + ["}"] * 20,
}
for name, body in BODIES.items():
    print(
        f"func.func @{name}(%x: memref<?xf64> {{llvm.noalias}}, %n: index, %c: i1, %v: {VECTOR}) {{"
    )
    print(START, *body, "return }", sep="\n")
