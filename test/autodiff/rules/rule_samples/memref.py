import numpy as np

from rule_samples import Sample

ROW = np.array([0.9, -1.1, 0.7])
MATRIX = np.array([[0.9, -1.1, 0.7], [0.5, 1.05, -0.8]])


def view(rules, lines, type_, at, array=MATRIX, source="memref<2x3xf64>", **options):
    """Return a sample that multiplies an element of the view `%v` of `%m` by `%x`, in a callee."""
    text = f"""
    func.func private @scale(%v: {type_}, %x: f64, %i: index) attributes {{no_inline}} {{
      %c0 = arith.constant 0 : index
      %old = memref.load %v[{at}] : {type_}
      %new = arith.mulf %old, %x : f64
      memref.store %new, %v[{at}] : {type_}
      return
    }}
    func.func @f(%m: {source}, %x: f64, %i: index) {{
      {lines}
      call @scale(%v, %x, %i) : ({type_}, f64, index) -> ()
      return
    }}"""
    return Sample(rules, text, array, 0.8, 1, **options)


def allocation(name, free):
    text = f"""(%x: f64, %n: index, %i: index, %j: index) -> f64 {{
      %m = memref.{name}(%n) : memref<?xf64>
      %square = arith.mulf %x, %x : f64
      memref.store %x, %m[%j] : memref<?xf64>
      memref.store %square, %m[%i] : memref<?xf64>
      %a = memref.load %m[%j] : memref<?xf64>
      %y = arith.mulf %a, %x : f64
      {"memref.dealloc %m : memref<?xf64>" if free else ""}
      return %y : f64
    }}"""
    tables = ("forward", "reverse", "batch", "shadow_allocation")
    rules = [f"{table}:memref.{name}" for table in tables] + ["memref.dealloc"] * free
    rules.append("batch:linalg.fill")  # It clears the shadow.
    return Sample(" ".join(rules), text, 0.9, 3, 2, 2)


def atomic(kind, rules):
    text = f"""(%m: memref<3xf64>, %x: f64, %i: index) -> f64 {{
      %old = memref.atomic_rmw {kind} %x, %m[%i] : (f64, memref<3xf64>) -> f64
      %y = arith.mulf %old, %x : f64
      return %y : f64
    }}"""
    return Sample(rules, text, ROW, 0.8, 1, lane_by_lane=kind == "addf")


SAMPLES = [
    Sample(
        "memref.load memref.store",
        """(%m: memref<3xf64>, %i: index, %j: index) {
          %a = memref.load %m[%i] : memref<3xf64>
          %b = memref.load %m[%j] : memref<3xf64>
          %p = arith.mulf %a, %b : f64
          memref.store %p, %m[%i] : memref<3xf64>
          return
        }""",
        *(ROW, 2, 1),
    ),
    allocation("alloc", free=True),
    allocation("alloca", free=False),
    Sample(
        "expansion:memref.alloca",
        """(%m: memref<3xf64>, %x: f64, %i: index, %j: index) -> f64 {
          %same = arith.cmpi eq, %i, %j : index
          %chosen = scf.if %same -> memref<3xf64> {
            %own = memref.alloca() : memref<3xf64>
            %s = math.sin %x : f64
            memref.store %s, %own[%i] : memref<3xf64>
            scf.yield %own : memref<3xf64>
          } else {
            scf.yield %m : memref<3xf64>
          }
          %a = memref.load %chosen[%j] : memref<3xf64>
          %y = arith.mulf %a, %x : f64
          return %y : f64
        }""",
        *(ROW, 0.8, 1, 1),
    ),
    atomic("addf", "forward:memref.atomic_rmw reverse:memref.atomic_rmw"),
    atomic("mulf", "expansion:memref.atomic_rmw"),
    Sample(
        "memref.generic_atomic_rmw",
        """(%m: memref<3xf64>, %x: f64, %i: index) {
          %unused = memref.generic_atomic_rmw %m[%i] : memref<3xf64> {
          ^bb0(%old: f64):
            %new = arith.mulf %old, %x : f64
            memref.atomic_yield %new : f64
          }
          return
        }""",
        *(ROW, 0.8, 1),
    ),
    Sample(
        "memref.alloca_scope memref.copy memref.realloc",
        """(%m: memref<3xf64>, %n: index, %i: index) -> f64 {
          %y = memref.alloca_scope -> f64 {
            %small = memref.alloc() : memref<3xf64>
            memref.copy %m, %small : memref<3xf64> to memref<3xf64>
            %large = memref.realloc %small(%n) : memref<3xf64> to memref<?xf64>
            %a = memref.load %large[%i] : memref<?xf64>
            memref.dealloc %large : memref<?xf64>
            %p = arith.mulf %a, %a : f64
            memref.alloca_scope.return %p : f64
          }
          return %y : f64
        }""",
        *(ROW, 5, 1),
    ),
    Sample(
        "memref.dim",
        """(%m: memref<?x?xf64>, %axis: index) -> index {
          %n = memref.dim %m, %axis : memref<?x?xf64>
          return %n : index
        }""",
        *(MATRIX, 1),
    ),
    Sample(
        "memref.assume_alignment memref.distinct_objects",
        """(%m: memref<3xf64>, %n: memref<3xf64>, %i: index) {
          %aligned = memref.assume_alignment %m, 8 : memref<3xf64>
          %from, %to = memref.distinct_objects %aligned, %n : memref<3xf64>, memref<3xf64>
          %a = memref.load %from[%i] : memref<3xf64>
          %p = arith.mulf %a, %a : f64
          memref.store %p, %to[%i] : memref<3xf64>
          return
        }""",
        *(ROW, ROW, 1),
    ),
    view(
        "memref.cast",
        "%v = memref.cast %m : memref<2x3xf64> to memref<?x?xf64>",
        *("memref<?x?xf64>", "%c0, %i"),
    ),
    view(
        "memref.subview",
        """%v = memref.subview %m[%i, 0] [1, 2] [1, 2]
             : memref<2x3xf64> to memref<2xf64, strided<[2], offset: ?>>""",
        *("memref<2xf64, strided<[2], offset: ?>>", "%i"),
    ),
    view(
        "memref.transpose",
        """%v = memref.transpose %m (a, b) -> (b, a)
             : memref<2x3xf64> to memref<3x2xf64, strided<[1, 3]>>""",
        *("memref<3x2xf64, strided<[1, 3]>>", "%c0, %i"),
    ),
    view(
        "memref.collapse_shape",
        "%v = memref.collapse_shape %m [[0, 1]] : memref<2x3xf64> into memref<6xf64>",
        *("memref<6xf64>", "%i"),
    ),
    view(
        "memref.expand_shape",
        """%v = memref.expand_shape %m [[0, 1]] output_shape [3, 2]
             : memref<6xf64> into memref<3x2xf64>""",
        *("memref<3x2xf64>", "%i, %c0", MATRIX.ravel(), "memref<6xf64>"),
    ),
    view(
        "memref.reshape",
        """%c0 = arith.constant 0 : index
           %c1 = arith.constant 1 : index
           %c2 = arith.constant 2 : index
           %c3 = arith.constant 3 : index
           %sizes = memref.alloca() : memref<2xindex>
           memref.store %c3, %sizes[%c0] : memref<2xindex>
           memref.store %c2, %sizes[%c1] : memref<2xindex>
           %v = memref.reshape %m(%sizes)
             : (memref<2x3xf64>, memref<2xindex>) -> memref<?x?xf64>""",
        *("memref<?x?xf64>", "%i, %c0"),
    ),
    view(
        "expansion:memref.reinterpret_cast enzyme.reinterpret",
        """%v = memref.reinterpret_cast %m to offset: [1], sizes: [2], strides: [4]
             : memref<2x3xf64> to memref<2xf64, strided<[4], offset: 1>>""",
        *("memref<2xf64, strided<[4], offset: 1>>", "%i"),
    ),
    view(
        "memref.extract_strided_metadata",
        """%row = memref.subview %m[%i, 0] [1, 3] [1, 1]
             : memref<2x3xf64> to memref<3xf64, strided<[1], offset: ?>>
           %base, %offset, %size, %stride = memref.extract_strided_metadata %row
             : memref<3xf64, strided<[1], offset: ?>> -> memref<f64>, index, index, index
           %v = memref.reinterpret_cast %base to offset: [%offset], sizes: [2], strides: [2]
             : memref<f64> to memref<2xf64, strided<[2], offset: ?>>""",
        *("memref<2xf64, strided<[2], offset: ?>>", "%i"),
        lane_by_lane=True,
    ),
    view(
        "memref.memory_space_cast",
        "%v = memref.memory_space_cast %m : memref<2x3xf64> to memref<2x3xf64, 1>",
        *("memref<2x3xf64, 1>", "%c0, %i"),
    ),
    Sample(
        "expansion:memref.view",
        """(%x: f64, %i: index, %j: index) -> f64 {
          %c8 = arith.constant 8 : index
          %bytes = memref.alloc() : memref<32xi8>
          %m = memref.view %bytes[%c8][] : memref<32xi8> to memref<3xf64>
          memref.store %x, %m[%i] : memref<3xf64>
          %a = memref.load %m[%j] : memref<3xf64>
          memref.dealloc %bytes : memref<32xi8>
          %y = arith.mulf %a, %x : f64
          return %y : f64
        }""",
        *(0.9, 1, 1),
    ),
    Sample(
        "expansion:memref.view",
        """(%x: f64, %i: index, %j: index) -> f64 {
          %c0 = arith.constant 0 : index
          %c8 = arith.constant 8 : index
          %c16 = arith.constant 16 : index
          %c24 = arith.constant 24 : index
          %bytes = memref.alloc() : memref<56xi8>
          %place = memref.view %bytes[%c0][] : memref<56xi8> to memref<index>
          %apart = memref.view %bytes[%c8][] : memref<56xi8> to memref<2xf64>
          %all = memref.view %bytes[%c24][%i] : memref<56xi8> to memref<2x?xf64>
          %shift = arith.addi %c24, %c16 : index
          %rest = memref.view %bytes[%shift][] : memref<56xi8> to memref<2xf64>
          memref.store %j, %place[] : memref<index>
          linalg.fill ins(%x : f64) outs(%all : memref<2x?xf64>)
          %sin = math.sin %x : f64
          %k = memref.load %place[] : memref<index>
          memref.store %sin, %all[%k, %c0] : memref<2x?xf64>
          linalg.exp ins(%rest : memref<2xf64>) outs(%apart : memref<2xf64>)
          %a = memref.load %apart[%c0] : memref<2xf64>
          %b = memref.load %apart[%j] : memref<2xf64>
          memref.dealloc %bytes : memref<56xi8>
          %y = arith.divf %a, %b : f64
          return %y : f64
        }""",
        *(0.9, 2, 1),
    ),
    Sample(
        "forward:memref.view reverse:memref.view",
        """(%x: f64, %i: index, %j: index) -> f64 {
          %c0 = arith.constant 0 : index
          %c8 = arith.constant 8 : index
          %bytes = memref.alloc() : memref<32xi8>
          %all = memref.view %bytes[%c0][] : memref<32xi8> to memref<4xf64>
          %rest = memref.view %bytes[%c8][] : memref<32xi8> to memref<3xf64>
          memref.store %x, %all[%i] : memref<4xf64>
          %tail = memref.subview %rest[%j] [1] [1] : memref<3xf64>
              to memref<f64, strided<[], offset: ?>>
          %a = memref.load %tail[] : memref<f64, strided<[], offset: ?>>
          memref.dealloc %bytes : memref<32xi8>
          %y = arith.mulf %a, %x : f64
          return %y : f64
        }""",
        *(0.9, 2, 1),
        width=1,
    ),
]
