# Nothing is compiled. These are the targets that users of MLIR projects expect:
#
#   cmake -B build
#   cmake --build build --target regenerate     # Python and reference pages from TableGen
#   cmake --build build --target check-enzyme   # every check and test

cmake_minimum_required(VERSION 3.20)
project(enzyme-mlir LANGUAGES NONE)

add_custom_target(regenerate
  COMMAND bash -ec "source tools/environment.sh; use_environment; enzyme-tblgen"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Regenerating from TableGen"
  USES_TERMINAL VERBATIM)

add_custom_target(check-enzyme
  COMMAND "${PROJECT_SOURCE_DIR}/tools/check"
  COMMENT "Running the enzyme-mlir checks"
  USES_TERMINAL VERBATIM)
