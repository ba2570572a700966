#include "bindings/runtime/python.h"

NB_MODULE(_native, module) {
    using namespace interop;
    // Buffers that are alive at exit are leaked on purpose.
    nb::set_leak_warnings(false);
    bind_errors(module);
    bind_interpreter(module);
    bind_stream(module);
    bind_buffer(module);
    bind_resources(module);
    bind_wrap(module);
    bind_lending(module);
    bind_converting(module);
    bind_turns(module);
    bind_keeping(module);
    bind_live_tensors(module);
    bind_c_api(module);
    bind_sharing(module);
    bind_control(module);
    bind_defaults(module);
    bind_libraries(module);
}
