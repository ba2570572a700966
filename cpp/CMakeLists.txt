function(add_module name destination)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" "SOURCES;STUB")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${given_SOURCES})
  nanobind_add_module(${name} NOMINSIZE LTO NB_SUPPRESS_WARNINGS ${sources})
  target_include_directories(${name} PRIVATE
    ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src/interop/include)
  target_include_directories(${name} SYSTEM PRIVATE ${requirements}/include)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
  target_compile_options(${name} PRIVATE
    -Wall -Wextra -fno-plt $<$<BOOL:${INTEROP_WERROR}>:-Werror>)
  nanobind_add_stub(${name}_stub MODULE ${name} OUTPUT ${name}.pyi ${given_STUB}
    PYTHON_PATH $<TARGET_FILE_DIR:${name}> DEPENDS ${name})
  install(TARGETS ${name} LIBRARY DESTINATION ${destination})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pyi DESTINATION ${destination})
endfunction()

add_module(_native interop SOURCES core/*.cpp bindings/*.cpp
  STUB INCLUDE_PRIVATE PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/bindings/stubs.pat)

# launch.cpp has the assembler include the kernels' PTX, which link-time optimisation cannot follow.
set_source_files_properties(core/copy/launch.cpp PROPERTIES
  COMPILE_OPTIONS -fno-lto OBJECT_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/core/copy/kernels.ptx)

# frames.h reads CPython's private structures, which any release may change. Where it does not
# compile, tracking goes through the public API, and there is no checker.
include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_INCLUDES ${Python_INCLUDE_DIRS} ${CMAKE_CURRENT_SOURCE_DIR})
check_cxx_source_compiles("#include <common/frames.h>\nint main() {}" INTEROP_READS_FRAMES)
if(NOT INTEROP_READS_FRAMES)
  message(WARNING "interop cannot read this Python's frames, so it is built without the checker")
  return()
endif()
target_compile_definitions(_native PRIVATE INTEROP_READS_FRAMES)
add_module(_engine interop/_check SOURCES checker/*.cpp)

# The wheel must stay under 1.5 MB. What the checker runs at each launch is built for speed, and the
# rest of it for size.
target_compile_options(_engine PRIVATE -O2)
file(GLOB seldom_run CONFIGURE_DEPENDS checker/bindings/*.cpp checker/*/graph*.cpp
  checker/*/shar*.cpp checker/engine/mappings.cpp checker/engine/other_processes.cpp)
set_source_files_properties(${seldom_run} checker/engine/journal.cpp
  checker/watch/mangling.cpp checker/watch/ufunc_names.cpp PROPERTIES COMPILE_OPTIONS -Os)
