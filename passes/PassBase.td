// The classes from which passes are defined.

#ifndef PASS_BASE
#define PASS_BASE

// `flag` is the option as users write it. `type` is "bool", "int", "str" or "list". A list is of
// strings, written with commas, and is empty by default.
class Option<string flag_, string pythonName_, string type_, string default_, string help_> {
  string flag = flag_;
  string pythonName = pythonName_;
  string type = type_;
  string defaultValue = default_;
  string help = help_;
}

class BoolOption<string flag, string name, string help, string default = "false">
    : Option<flag, name, "bool", default, help>;
class IntOption<string flag, string name, string help, string default>
    : Option<flag, name, "int", default, help>;
class StringOption<string flag, string name, string help, string default = "">
    : Option<flag, name, "str", default, help>;
class ListOption<string flag, string name, string help> : Option<flag, name, "list", "", help>;

// `shell` is "module.function" within enzyme_mlir/passes/. The function takes the op, and the
// generated dataclass `<Record>Options` if the pass has options.
class Pass<string flag_, string shell_> {
  string flag = flag_;
  string shell = shell_;
  string summary = "";
  string description = "";
  list<Option> options = [];
  bit needsModule = false;
}

// A pass that adds or changes functions, and so cannot run on just one.
class ModulePass<string flag, string shell> : Pass<flag, shell> {
  let needsModule = true;
}

#endif // PASS_BASE
