#include "core/base/process.h"

#include <pthread.h>

namespace interop {
namespace {

struct NoEmbedder final : Embedder {
} no_embedder;

void unlock_ledger() { ledger_mutex.unlock(); }

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { ledger_mutex.lock(); }, unlock_ledger, unlock_ledger);

}  // namespace

Embedder* embedder = &no_embedder;
std::mutex ledger_mutex;

}  // namespace interop
