cmake_minimum_required(VERSION 3.18...4.0)
project(interop LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(INTEROP_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# nanobind, cuda.h and dlpack.h come from the build requirements, which pip puts in a new folder
# every time. They are copied to a lasting one, so that a second install compiles nothing again.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path)
set(requirements ${CMAKE_BINARY_DIR}/requirements)

function(copy_requirement folder landmark pattern into)
  unset(root CACHE)
  find_path(root ${landmark} PATHS ${python_path} PATH_SUFFIXES ${folder} NO_DEFAULT_PATH REQUIRED)
  file(GLOB_RECURSE files RELATIVE ${root} ${root}/${pattern})
  list(FILTER files EXCLUDE REGEX "__pycache__")
  foreach(file IN LISTS files)
    configure_file(${root}/${file} ${requirements}/${into}/${file} COPYONLY)
  endforeach()
endfunction()

copy_requirement(nanobind cmake/nanobind-config.cmake * nanobind)
copy_requirement(nvidia/cu13/include cuda.h cuda.h include)
copy_requirement(tvm_ffi/include dlpack/dlpack.h dlpack/dlpack.h include)
set(nanobind_DIR ${requirements}/nanobind/cmake)
find_package(nanobind CONFIG REQUIRED)

# Its own folder in the build, since scikit-build-core clears the top one's objects.
add_subdirectory(cpp)
