import numpy as np

from rule_samples import Sample

ROW = np.array([0.9, -1.1, 0.7, 0.4])
UNARY = (
    "acos asin atan ceil cos cosh exp exp2 exp10 fabs floor log log10 log2 nearbyint rint round"
    " roundeven sin sinh sqrt tan tanh trunc"
)
BINARY = "atan2 copysign pow maxnum minnum maximum minimum"
INTEGER = "add sub mul sdiv udiv srem urem and or xor shl lshr ashr"
V = "vector<4xf64>"


def expansions(names):
    return " ".join(f"expansion:llvm.{name}" for name in names.split())


def total(lines, parameters="%x: f64, %z: f64", type_="f64"):
    """Return a function that multiplies `%x` by the sum of what `lines` compute, each a `type_`."""
    text = [f"({parameters}) -> f64 {{", "%sum0 = arith.constant 0.0 : f64"]
    for k, line in enumerate(lines):
        convert = (
            "arith.negf %v{} : f64" if type_ == "f64" else f"arith.sitofp %v{{}} : {type_} to f64"
        )
        text += [f"%v{k} = {line}", f"%f{k} = {convert.format(k)}"]
        text += [f"%sum{k + 1} = arith.addf %sum{k}, %f{k} : f64"]
    return "\n".join([*text, f"%y = arith.mulf %sum{len(lines)}, %x : f64", "return %y : f64 }"])


def intrinsics(names, operands, **options):
    kinds = ", ".join(["f64"] * len(operands.split()))
    lines = [f'"llvm.intr.{name}"({operands}) : ({kinds}) -> f64' for name in names.split()]
    rules = expansions(" ".join(f"intr.{name}" for name in names.split()))
    return Sample(rules, total(lines), 0.7, 1.3, **options)


def pointers(rules, lines, declarations="", **options):
    """Return a sample on the four doubles at `%p`, of which `%q` is the third."""
    text = f"""{declarations}
    func.func @f(%p: !llvm.ptr, %x: f64, %n: i64) -> f64 {{
      %null = llvm.mlir.zero : !llvm.ptr
      %q = llvm.getelementptr %p[%n] : (!llvm.ptr, i64) -> !llvm.ptr, f64
      %bytes = llvm.mlir.constant(16 : i64) : i64
      {lines}
      %y = llvm.fmul %v, %x : f64
      return %y : f64
    }}"""
    return Sample(rules, text, ROW, 0.8, 2, width=1, **options)


def allocation(rule, allocate, free="", declarations=""):
    lines = f"""%m = {allocate}
      llvm.store %x, %m : f64, !llvm.ptr
      %r = llvm.getelementptr %m[%n] : (!llvm.ptr, i64) -> !llvm.ptr, f64
      %s = llvm.intr.sin(%x) : (f64) -> f64
      llvm.store %s, %r : f64, !llvm.ptr
      %v = llvm.load %r : !llvm.ptr -> f64
      {free}"""
    rules = " ".join(f"{table}:{rule}" for table in ("forward", "reverse", "shadow_allocation"))
    rules += " expansion:llvm.alloca" * (rule == "llvm.alloca")
    return pointers(rules, "%count = llvm.mlir.constant(32 : i64) : i64\n" + lines, declarations)


def bytes_moved(name, operands, kinds, order=1):
    length, given = ("len = 16 : i64, ", "") if "inline" in name else ("", ", %bytes")
    lines = f"""%zero = llvm.mlir.constant(0 : i8) : i8
      %next = llvm.getelementptr %p[1] : (!llvm.ptr) -> !llvm.ptr, f64
      %v = llvm.load %q : !llvm.ptr -> f64
      "llvm.intr.{name}"({operands}{given}) <{{{length}isVolatile = false}}>
          : ({kinds}{", i64" if given else ""}) -> ()"""
    return pointers(f"forward:llvm.intr.{name} reverse:llvm.intr.{name}", lines, order=order)


ARITHMETIC = [
    intrinsics(UNARY, "%x"),
    intrinsics("ssa.copy", "%x", order=1),  # Only LLVM's optimiser can compile it.
    intrinsics(BINARY, "%x, %z"),
    intrinsics("fma fmuladd", "%x, %z, %x"),
    Sample(
        expansions("fadd fsub fmul fdiv frem fneg freeze bitcast mlir.constant mlir.zero")
        + " "
        + expansions("mlir.undef mlir.poison fcmp select intr.powi intr.sincos")
        + " forward:llvm.intr.ldexp reverse:llvm.intr.ldexp batch:llvm.intr.ldexp",
        total(
            [
                *(f"llvm.{name} %z, %x : f64" for name in "fadd fsub fmul fdiv frem".split()),
                "llvm.fneg %z : f64",
                "llvm.freeze %z : f64",
                "llvm.bitcast %z : f64 to f64",
                "llvm.mlir.constant(1.5 : f64) : f64",
                """llvm.mlir.zero : f64
                %undefined = llvm.mlir.undef : f64
                %poison = llvm.mlir.poison : f64
                %less = llvm.fcmp "olt" %x, %z : f64
                %both = llvm.intr.sincos(%z) : (f64) -> !llvm.struct<(f64, f64)>""",
                "llvm.select %less, %z, %x : i1, f64",
                "llvm.extractvalue %both[1] : !llvm.struct<(f64, f64)>",
                "llvm.intr.powi(%z, %n) : (f64, i32) -> f64",
                "llvm.intr.ldexp(%z, %n) : (f64, i32) -> f64",
            ],
            "%x: f64, %z: f64, %n: i32",
        ),
        *(0.7, 1.2, 3),
    ),
    Sample(
        expansions(f"{INTEGER} intr.smax intr.smin intr.umax intr.umin intr.abs intr.ctlz")
        + " "
        + expansions("intr.cttz intr.ctpop intr.expect intr.expect.with.probability icmp")
        + " "
        + expansions("sext zext trunc fptosi fptoui sitofp uitofp"),
        total(
            [
                *(f"llvm.{name} %i, %j : i32" for name in INTEGER.split()),
                *(
                    f"llvm.intr.{x}(%i, %j) : (i32, i32) -> i32"
                    for x in "smax smin umax umin".split()
                ),
                '"llvm.intr.abs"(%i) <{is_int_min_poison = false}> : (i32) -> i32',
                '"llvm.intr.ctlz"(%i) <{is_zero_poison = false}> : (i32) -> i32',
                '"llvm.intr.cttz"(%i) <{is_zero_poison = false}> : (i32) -> i32',
                "llvm.intr.ctpop(%i) : (i32) -> i32",
                "llvm.intr.expect %i, %j : i32",
                """llvm.intr.expect.with.probability %i, %j, 0.5 : i32
                %more = llvm.icmp "sgt" %i, %j : i32
                %wide = llvm.sext %i : i32 to i64
                %signed = llvm.sitofp %i : i32 to f64
                %unsigned = llvm.uitofp %j : i32 to f64""",
                "llvm.zext %more : i1 to i32",
                "llvm.trunc %wide : i64 to i32",
                "llvm.fptosi %signed : f64 to i32",
                "llvm.fptoui %unsigned : f64 to i32",
            ],
            "%x: f64, %i: i32, %j: i32",
            "i32",
        ),
        *(0.7, 22, 3),
        order=1,
    ),
    Sample(
        expansions("fptrunc fpext intr.experimental.constrained.fptrunc"),
        """(%x: f64) -> f64 {
          %narrow = llvm.fptrunc %x : f64 to f32
          %up = llvm.intr.experimental.constrained.fptrunc %x upward ignore : f64 to f32
          %square = llvm.fmul %narrow, %up : f32
          %y = llvm.fpext %square : f32 to f64
          return %y : f64
        }""",
        0.7,
        order=1,
    ),
    Sample(
        expansions("extractelement insertelement shufflevector")
        + "".join(
            f" expansion:llvm.intr.vector.reduce.f{name}"
            for name in "add mul max min maximum minimum".split()
        ),
        total(
            [
                f"""llvm.extractelement %a[%i : i32] : {V}
                %b = llvm.insertelement %x, %a[%i : i32] : {V}
                %c = llvm.shufflevector %a, %b [5, 0, 1, 6] : {V}""",
                *(
                    f'"llvm.intr.vector.reduce.f{name}"(%x, %c) : (f64, {V}) -> f64'
                    for name in ("add", "mul")
                ),
                *(
                    f"llvm.intr.vector.reduce.f{name}(%c) : ({V}) -> f64"
                    for name in "max min maximum minimum".split()
                ),
            ],
            f"%x: f64, %a: {V}, %i: i32",
        ),
        *(0.5, ROW, 1),
        order=1,
    ),
    Sample(
        "expansion:llvm.call",
        """
        llvm.func @hypot(f64, f64) -> f64
        llvm.func @fdim(f64, f64) -> f64
        llvm.func @exp10(f64) -> f64
        llvm.func @erf(f64) -> f64
        llvm.func @ldexp(f64, i32) -> f64
        func.func @f"""
        + total(
            [
                *(f"llvm.call @{x}(%z, %x) : (f64, f64) -> f64" for x in ("hypot", "fdim")),
                *(f"llvm.call @{x}(%z) : (f64) -> f64" for x in ("exp10", "erf")),
                "llvm.call @ldexp(%z, %n) : (f64, i32) -> f64",
            ],
            "%x: f64, %z: f64, %n: i32",
        ),
        *(0.7, 1.2, -2),
    ),
]

PAIR = "!llvm.struct<(f64, array<1 x f64>)>"
MEMORY = [
    pointers(
        " ".join(
            f"{table}:llvm.{op}"
            for table in ("forward", "reverse")
            for op in ("load", "store", "getelementptr")
        ),
        """%v = llvm.load %q : !llvm.ptr -> f64
        %w = llvm.fmul %v, %x : f64
        llvm.store %w, %q : f64, !llvm.ptr""",
    ),
    allocation("llvm.alloca", "llvm.alloca %count x f64 : (i64) -> !llvm.ptr"),
    allocation(
        "llvm.call",
        "llvm.call @malloc(%count) : (i64) -> !llvm.ptr",
        "llvm.call @free(%m) : (!llvm.ptr) -> ()",
        "llvm.func @malloc(i64) -> !llvm.ptr\nllvm.func @free(!llvm.ptr)",
    ),
    pointers(
        "forward:llvm.mlir.zero reverse:llvm.mlir.zero",
        """%given = llvm.icmp "ne" %n, %bytes : i64
        %r = llvm.select %given, %q, %null : i1, !llvm.ptr
        %v = llvm.load %r : !llvm.ptr -> f64""",
    ),
    bytes_moved("memcpy", "%q, %p", "!llvm.ptr, !llvm.ptr"),
    bytes_moved("memcpy.inline", "%p, %q", "!llvm.ptr, !llvm.ptr"),
    bytes_moved("memmove", "%q, %next", "!llvm.ptr, !llvm.ptr"),
    bytes_moved("memmove", "%next, %q", "!llvm.ptr, !llvm.ptr", order=2),
    bytes_moved("memset", "%q, %zero", "!llvm.ptr, i8"),
    bytes_moved("memset.inline", "%next, %zero", "!llvm.ptr, i8"),
    pointers(
        "expansion:llvm.load expansion:llvm.store "
        + " ".join(
            f"{x}:llvm.{y}value" for x in ("forward", "reverse") for y in ("insert", "extract")
        ),
        f"""%pair = llvm.load %q : !llvm.ptr -> {PAIR}
        %new = func.call @step(%pair) : ({PAIR}) -> {PAIR}
        llvm.store %new, %p : {PAIR}, !llvm.ptr
        %v = llvm.extractvalue %new[1, 0] : {PAIR}""",
        f"""func.func private @step(%pair: {PAIR}) -> {PAIR} attributes {{no_inline}} {{
          %a = llvm.extractvalue %pair[0] : {PAIR}
          %b = llvm.extractvalue %pair[1, 0] : {PAIR}
          %product = llvm.fmul %a, %b : f64
          %new = llvm.insertvalue %product, %pair[1, 0] : {PAIR}
          return %new : {PAIR}
        }}""",
    ),
]

SAMPLES = ARITHMETIC + MEMORY
