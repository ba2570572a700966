#include "checker/engine/mappings.h"

#include <cinttypes>
#include <cstdio>
#include <cstring>

namespace check {
namespace {

auto open_to_read(const std::string& path) {
    return std::unique_ptr<FILE, int (*)(FILE*)>(std::fopen(path.c_str(), "re"), std::fclose);
}

}  // namespace

std::optional<SharedMapping> shared_mapping_at(uintptr_t address) {
    const auto maps = open_to_read("/proc/self/maps");
    Range range;
    char rights[5], rest[4200];
    uint64_t offset, file[3];
    while (maps &&
           std::fscanf(maps.get(),
                       "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %" SCNx64 ":%" SCNx64 " %" SCNu64,
                       &range.begin, &range.end, rights, &offset, file, file + 1, file + 2) == 7 &&
           std::fgets(rest, sizeof rest, maps.get())) {
        if (!range.has(address)) continue;
        if (rights[3] != 's') break;
        return SharedMapping{digest(file, sizeof file) + offset - range.begin, rights[1] == 'w',
                             std::strstr(rest, "/memfd:") || std::strstr(rest, "/dev/shm/")};
    }
    return {};
}

bool has_ended(int process) {
    const auto file = open_to_read("/proc/" + std::to_string(process) + "/stat");
    char line[512];
    if (!file || !std::fgets(line, sizeof line, file.get())) return true;
    const char* const after_name = std::strrchr(line, ')');
    return after_name && after_name[2] == 'Z';
}

}  // namespace check
