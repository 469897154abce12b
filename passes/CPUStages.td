// The stages that only the CPU back end has.

def RefuseForCPU : Stage<"enzyme-refuse-for-cpu", "backends.cpu.conversion.refuse_unsupported",
    "Refuse what the CPU back end would drop">;
def ConvertToLLVM : Stage<"enzyme-convert-to-llvm", "backends.cpu.conversion.convert_stand_alone",
    "Convert loops, buffers and vectors to the LLVM dialect">;
