// The tensors that each of torch's operations reads and writes, from its RecordFunction callbacks.
// A dispatch mode would tell the same, at several times the cost of the operation. We are not built
// against torch, so its layouts are learnt from a probe, and tensors are read through its C shim.
#include <cstring>

#include "checker/host/host.h"
#include "checker/watch/shared_object.h"

namespace check {

struct Operation {
    struct Argument {
        void* tensor;
        bool is_written, is_updated;
    };
    struct Operand {
        Touch touch;
        uintptr_t reach;  // the furthest end, of this one and of those that begin before it
    };

    const void* record;
    const void* frame;  // the Python function that called it
    uint64_t call;      // shared with the operations that it calls by itself
    Name name;          // null if it is not one of ATen's, whose arguments we cannot vouch for
    std::vector<Argument> arguments;
    std::vector<Range> allocated;
    Range workspace;
    bool is_described;
    std::vector<Operand> operands;
};

namespace {

// c10::IValue
struct Value {
    uintptr_t payload;
    uint32_t tag;
};
struct Values {
    const Value* first;
    size_t count;
};

struct Nothing {};
// at::RecordFunctionCallback. adapters/torch/check.py compares it with torch's header.
struct Callback {
    std::unique_ptr<Nothing> (*start)(const void* record);
    void (*end)(const void* record, Nothing*);
    double sampling = 1;
    bool scopes[10] = {true};  // only operations
    bool needs_inputs = true, needs_outputs = false, needs_ids = false;
};

struct {
    const char* (*name)(const void*), *(*overload)(const void*);
    int32_t (*is_defined)(void**, bool*), (*layout)(void**, int32_t*), (*dtype)(void**, int32_t*);
    int32_t (*device_type)(void**, int32_t*), (*data)(void**, void**), (*dim)(void**, int64_t*);
    int32_t (*sizes)(void**, int64_t**), (*strides)(void**, int64_t**);
    int32_t (*strided)(), (*cuda)(), (*cpu)();
    size_t (*element_size)(int32_t);
    void (*remove_callback)(uint64_t);
    uint64_t callback;
} torch;

struct {
    uintptr_t a = 0, b = 0;
    // In words: of the inputs in a RecordFunction, and of the elements in a list.
    size_t inputs = 0, elements = 0;
    uint32_t tensor_tag = 0, list_tag = 0;
    std::atomic<bool> is_learnt{false};
} layout;

auto& written = *new WrittenArguments;
std::atomic<uint64_t> calls{0};

struct Schema {
    Name name = nullptr;
    WrittenArguments::mapped_type written = {0, 0, -1};
    bool updates = false;
};

// Entries above `depth` are kept for their memory.
struct Stack {
    std::vector<Operation> operations;
    size_t depth = 0;
    std::unordered_map<const char*, Schema> schemas;
};

// Never freed for the main thread, on which torch still runs while thread-locals are destroyed.
Stack& this_stack() {
    static const pthread_key_t key = [] {
        pthread_key_t made;
        pthread_key_create(&made, [](void* stack) { delete static_cast<Stack*>(stack); });
        return made;
    }();
    auto* stack = static_cast<Stack*>(pthread_getspecific(key));
    if (!stack) pthread_setspecific(key, stack = new Stack);
    return *stack;
}

Values inputs_of(const void* record) {
    const auto* words = static_cast<const uintptr_t*>(record) + layout.inputs;
    return {reinterpret_cast<const Value*>(words[0]), words[1]};
}

Values elements_of(const Value& list) {
    const auto* ends = reinterpret_cast<const Value* const*>(list.payload) + layout.elements;
    return {ends[0], size_t(ends[1] - ends[0])};
}

// Only follows pointers that are plainly good: into this thread's stack, or to two elements.
void learn_layout(const void* record, std::string_view name) {
    const auto is_probe = [](Values values) {
        return values.first[0].payload == layout.a && values.first[1].payload == layout.b;
    };
    const uintptr_t here = key_of(&name);
    if (name == "aten::add") {
        for (layout.inputs = 1; layout.inputs < 48; ++layout.inputs) {
            const Values values = inputs_of(record);
            if (values.count == 3 && key_of(values.first) - here < 1 << 16 && is_probe(values))
                return void(layout.tensor_tag = values.first->tag);
        }
    } else if (name == "aten::cat" && layout.tensor_tag) {
        const Value& list = *inputs_of(record).first;
        for (layout.elements = 1; layout.elements < 5; ++layout.elements) {
            if (const Values values = elements_of(list); values.count == 2 && is_probe(values))
                return void(layout.list_tag = list.tag);
        }
    }
}

Schema schema_of(const void* record, const char* name, Stack& stack) {
    if (std::strncmp(name, "aten::", 6)) return {};
    // Each overload has a string of its own, which lasts.
    Schema& schema = stack.schemas[name];
    if (schema.name) return schema;
    const auto found = written.find(std::string(name) + '.' + torch.overload(record));
    if (found != written.end()) schema.written = found->second;
    for (const std::string_view each : {"add_", "sub_", "mul_", "div_", "addcmul_", "addmm_",
                                        "lerp_", "index_add_", "scatter_add_"})
        schema.updates |= each == name + 6;
    schema.name = intern(name);
    return schema;
}

std::unique_ptr<Nothing> start(const void* record) {
    const char* name = torch.name(record);
    if (!layout.is_learnt) return layout.a ? learn_layout(record, name) : void(), nullptr;
    Stack& stack = this_stack();
    const Schema schema = schema_of(record, name, stack);
    if (!schema.name && !stack.depth) return nullptr;
    // torch's workers have no line of their own, and borrow this one if they trap on a pinned page.
    if (!stack.depth && has_pinned()) current_site();
    if (stack.depth == stack.operations.size()) stack.operations.emplace_back();
    Operation& operation = stack.operations[stack.depth++];
    operation.record = record;
    operation.frame = current_frame();
    const Operation* caller = stack.depth > 1 ? &operation - 1 : nullptr;
    operation.call = caller && caller->frame == operation.frame ? caller->call : ++calls;
    operation.name = schema.name;
    operation.is_described = false;
    operation.arguments.clear();
    operation.allocated.clear();
    operation.workspace = {};
    const Values inputs = schema.name ? inputs_of(record) : Values{};
    const auto [always, unless_off, flag] = schema.written;
    const bool is_off = size_t(flag) < inputs.count && !uint8_t(inputs.first[flag].payload);
    const uint64_t writes = is_off ? always : always | unless_off;
    for (size_t index = 0; index < inputs.count; ++index) {
        const Value& input = inputs.first[index];
        const Values values = input.tag == layout.list_tag ? elements_of(input) : Values{&input, 1};
        for (const Value* value = values.first; value != values.first + values.count; ++value) {
            const bool is_written = index < 64 && writes >> index & 1;
            if (value->tag == layout.tensor_tag)
                operation.arguments.push_back({reinterpret_cast<void*>(value->payload), is_written,
                                               is_written && schema.updates});
        }
    }
    return nullptr;
}

void end(const void* record, Nothing*) {
    Stack& stack = this_stack();
    if (stack.depth && stack.operations[stack.depth - 1].record == record) --stack.depth;
}

// An empty range if it has no bytes that a kernel could reach. A CPU tensor may be pinned.
Touch describe(Operation::Argument argument) {
    void **tensor = &argument.tensor, *data = nullptr;
    bool is_defined = false;
    int32_t kind, device, dtype;
    int64_t dim, *sizes, *strides;
    if (torch.is_defined(tensor, &is_defined) || !is_defined || torch.layout(tensor, &kind) ||
        kind != torch.strided() || torch.device_type(tensor, &device) ||
        (device != torch.cuda() && device != torch.cpu()) || torch.dim(tensor, &dim) ||
        torch.sizes(tensor, &sizes) || torch.strides(tensor, &strides) ||
        torch.dtype(tensor, &dtype) || torch.data(tensor, &data) || !data)
        return {};
    int64_t span = 1, count = 1;
    for (int64_t axis = 0; axis < dim; ++axis) {
        if (!sizes[axis]) return {};
        span += (sizes[axis] - 1) * strides[axis];
        count *= strides[axis] ? sizes[axis] : 1;
    }
    Touch touch{{key_of(data), key_of(data) + span * torch.element_size(dtype)},
                argument.is_written ? Effect::writes : Effect::reads,
                span <= count};
    touch.is_update = argument.is_updated;
    return touch;
}

// Put off until a launch, since most operations make none.
void describe_operands(Operation& operation) {
    auto& operands = operation.operands;
    operands.clear();
    for (const Operation::Argument& argument : operation.arguments) {
        if (const Touch touch = describe(argument); touch.range.end) operands.push_back({touch, 0});
    }
    std::sort(operands.begin(), operands.end(), [](const auto& left, const auto& right) {
        return left.touch.range.begin < right.touch.range.begin;
    });
    uintptr_t reach = 0;
    for (auto& operand : operands) operand.reach = reach = std::max(reach, operand.touch.range.end);
    operation.is_described = true;
}

}  // namespace

bool is_in_torch() { return layout.is_learnt && this_stack().depth; }

Operation* current_operation() {
    if (!layout.is_learnt) return nullptr;
    Stack& stack = this_stack();
    Operation* operation = stack.depth ? &stack.operations[stack.depth - 1] : nullptr;
    return operation && operation->name ? operation : nullptr;
}

Range& workspace_of(Operation& operation) { return operation.workspace; }

// Python code can run inside an operation, and its races are the program's.
Work begin_work(Name name, const Operation* operation) {
    if (!operation) return {name};
    return {name, operation->name, {}, operation->frame == current_frame() ? operation->call : 0};
}

// The operations around this one get it as a result, or as a temporary. Some of them resize an
// argument with it.
void note_torch_allocation(Range range) {
    if (!layout.is_learnt) return;
    Stack& stack = this_stack();
    for (size_t level = 0; level < stack.depth; ++level) {
        Operation& operation = stack.operations[level];
        if (operation.name) operation.allocated.push_back(range);
        operation.is_described = false;
    }
}

Touch operand_at(Operation& operation, uintptr_t address) {
    if (!operation.is_described) describe_operands(operation);
    const auto& operands = operation.operands;
    auto next = std::upper_bound(
        operands.begin(), operands.end(), address,
        [](uintptr_t wanted, const auto& operand) { return wanted < operand.touch.range.begin; });
    // Of those that have the address: the nearest, and of two at one address the written one.
    Touch best;
    for (; next != operands.begin() && address < std::prev(next)->reach; --next) {
        const Touch& touch = std::prev(next)->touch;
        const bool is_twin = touch.range.begin == best.range.begin;
        if (touch.range.has(address) &&
            (!best.range.end || (is_twin && touch.effect > best.effect)))
            best = touch;
    }
    for (auto block = operation.allocated.rbegin();
         !best.range.end && block != operation.allocated.rend(); ++block) {
        if (block->has(address)) best = {*block, Effect::writes, true};
    }
    return best;
}

void watch_torch_operations(const std::string& path, WrittenArguments written_arguments) {
    const SharedObject library(path);
    uint64_t (*add_callback)(Callback);
    library.find(add_callback, "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
    library.find(torch.remove_callback, "_ZN2at14removeCallbackEm");
    library.find(torch.name, "_ZNK2at14RecordFunction4nameEv");
    library.find(torch.overload, "_ZNK2at14RecordFunction13overload_nameEv");
    library.find(torch.is_defined, "aoti_torch_is_defined");
    library.find(torch.layout, "aoti_torch_get_layout");
    library.find(torch.dtype, "aoti_torch_get_dtype");
    library.find(torch.device_type, "aoti_torch_get_device_type");
    library.find(torch.data, "aoti_torch_get_data_ptr");
    library.find(torch.dim, "aoti_torch_get_dim");
    library.find(torch.sizes, "aoti_torch_get_sizes");
    library.find(torch.strides, "aoti_torch_get_strides");
    library.find(torch.strided, "aoti_torch_layout_strided");
    library.find(torch.cuda, "aoti_torch_device_type_cuda");
    library.find(torch.cpu, "aoti_torch_device_type_cpu");
    library.find(torch.element_size, "aoti_torch_dtype_element_size");
    if (written.empty())
        written = std::move(written_arguments);  // later, threads may be reading it
    torch.callback = add_callback({start, end});
}

void stop_watching_torch_operations() { torch.remove_callback(torch.callback); }

void begin_torch_probe(uintptr_t a, uintptr_t b) { layout.a = a, layout.b = b; }

bool end_torch_probe() {
    layout.a = 0;
    return layout.is_learnt = layout.tensor_tag && layout.list_tag;
}

}  // namespace check
