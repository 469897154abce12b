// The stages that check a program as it was written, and expand its requests.

def ExpandRequests : Stage<"enzyme-expand-requests", "passes.lower.expand_for_cpu",
    "Expand every request, and keep the other enzyme ops for a back end">;
