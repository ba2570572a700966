cmake_minimum_required(VERSION 3.18...4.0)
project(interop LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(INTEROP_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Both headers come from wheels that pyproject.toml lists as build requirements.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path)
find_path(CUDA_H_DIR cuda.h PATHS ${python_path} PATH_SUFFIXES nvidia/cu13/include
  NO_DEFAULT_PATH REQUIRED)
find_path(DLPACK_H_DIR dlpack/dlpack.h PATHS ${python_path} PATH_SUFFIXES tvm_ffi/include
  NO_DEFAULT_PATH REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS interop/_core/*.cpp interop/_bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE LTO NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE interop)
target_include_directories(_native SYSTEM PRIVATE ${CUDA_H_DIR} ${DLPACK_H_DIR})
# launch.cpp has the assembler include the kernels' PTX, which link-time optimisation cannot follow.
set_source_files_properties(interop/_core/copy/launch.cpp PROPERTIES
  COMPILE_OPTIONS -fno-lto OBJECT_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/interop/_core/copy/kernels.ptx)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra -fno-plt $<$<BOOL:${INTEROP_WERROR}>:-Werror>)

nanobind_add_stub(_native_stub MODULE _native OUTPUT _native.pyi INCLUDE_PRIVATE
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/interop/_bindings/stubs.pat
  PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)

# The race checker shares no code with the rest.
file(GLOB_RECURSE check_sources CONFIGURE_DEPENDS interop/_check/*.cpp)
nanobind_add_module(_engine NOMINSIZE LTO NB_SUPPRESS_WARNINGS ${check_sources})
target_include_directories(_engine PRIVATE interop)
target_include_directories(_engine SYSTEM PRIVATE ${CUDA_H_DIR} ${DLPACK_H_DIR})
target_link_libraries(_engine PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_compile_options(_engine PRIVATE -Wall -Wextra $<$<BOOL:${INTEROP_WERROR}>:-Werror>)
nanobind_add_stub(_engine_stub MODULE _engine OUTPUT _engine.pyi
  PYTHON_PATH $<TARGET_FILE_DIR:_engine> DEPENDS _engine)

install(TARGETS _engine LIBRARY DESTINATION interop/_check)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_engine.pyi DESTINATION interop/_check)
install(TARGETS _native LIBRARY DESTINATION interop)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi DESTINATION interop)
