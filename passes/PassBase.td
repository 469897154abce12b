// The classes from which passes are defined.

#ifndef PASS_BASE
#define PASS_BASE

// `flag` is the option as users write it, and `parameter` the keyword argument that it becomes, or
// "" if it has no effect. `type` is "bool", "int", "str" or "list". A list is of strings, written
// with commas, and is empty by default.
class Option<string flag_, string parameter_, string type_, string default_, string help_> {
  string flag = flag_;
  string parameter = parameter_;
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

// `function` is a dotted path within enzyme_mlir. It takes the op, then the options by keyword. If
// it has a parameter `target`, that is the module's `Target`.
class Pass<string flag_, string function_> {
  string kind = "Pass";
  string flag = flag_;
  string function = function_;
  string summary = "";
  string description = "";
  list<Option> options = [];
}

// A pass that adds or changes functions, and so cannot run on just one.
class ModulePass<string flag, string function> : Pass<flag, function> {
  let kind = "ModulePass";
}

// A step of a pipeline, on a module. Stages may change from one release to the next.
class Stage<string flag, string function, string summary_> : Pass<flag, function> {
  let kind = "Stage";
  let summary = summary_;
}

// A stage that only makes the code faster, so that a pipeline may leave it out.
class Optimization<string flag, string function, string summary> : Stage<flag, function, summary> {
  let kind = "Optimization";
}

// `function` takes only the options, and returns the passes to run.
class Pipeline<string flag, string function, list<Option> own = []> : Pass<flag, function> {
  let kind = "Pipeline";
  let options = own # [ListOption<"disable", "disable", "The optimizations to leave out.">];
}

#endif // PASS_BASE
