// The stages that only the CUDA back end has.
