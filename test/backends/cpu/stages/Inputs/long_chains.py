"""Prints a long chain of calls and a long chain of additions."""

print("llvm.func @f0()")
for k in range(16):
    print(f"llvm.func @f{k + 1}() {{ llvm.call @f{k}() : () -> () llvm.return }}")
print("llvm.func @sum(%x0: f64) -> f64 {")
for k in range(1024):
    print(f"%x{k + 1} = llvm.fadd %x{k}, %x0 : f64")
print("llvm.return %x1024 : f64 }")
