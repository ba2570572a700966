// What a view's consumers wait for: its readiness where that is known, and otherwise its users.
#include "common/observer.h"
#include "core/block/view.h"
#include "core/cuda/waits.h"

namespace interop {
namespace {

void order_host(const View& view, Access at_least) {
    const std::optional<readiness::Ready> ready = view.ready();
    if (!ready) return view.block->wait_on_host(at_least);
    view.block->context->legacy->require_usable();
    for (const Ref<Mark>& mark : ready->writes) {
        if (!mark->passed()) mark->event.wait_on_host();
    }
    if (at_least != Access::write) wait_on_host(ready->readers);
    view.block->require_whole();
}

}  // namespace

std::optional<readiness::Ready> View::ready() const {
    if (!readiness::any() || !block->context) return {};
    block->expose();
    return readiness::find(bytes(), layout);
}

void View::order(Stream& stream, Access at_least) const {
    const std::optional<readiness::Ready> known = ready();
    if (!known) return block->order(stream, at_least);
    block->require_whole();
    for (const Ref<Mark>& mark : known->writes) follow(stream, mark);
    if (at_least != Access::write) wait_for(known->readers, stream);
}

void View::mark_ready() const {
    if (!block->context || !layout.count) return;
    block->context->legacy->require_usable();
    // Only we have written private memory, so what we know of it is still true.
    std::optional<readiness::Ready> known = block->is_private() ? ready() : std::nullopt;
    if (!known) {
        std::optional<Marks> marks = mark_now(block->users_with(Access::write), true);
        if (!marks) return readiness::end(bytes());
        known = {std::move(*marks), {}};
        for (const User& user : block->users_with(Access::read)) {
            if (user.access == Access::read) known->readers.push_back(user);
        }
    }
    block->mark_ready(bytes(), &layout, readiness::Source::program, std::move(*known));
}

bool View::is_ready() const {
    if (!block->context || !layout.count) return true;
    block->context->legacy->require_usable();
    if (const std::optional<readiness::Ready> known = ready()) return have_passed(known->writes);
    const std::optional<Marks> marks = mark_now(block->users_with(Access::write), false);
    // A stream has a mark only if it is busy, but a fence takes a moment even on an idle GPU.
    const auto has_passed = [](const Ref<Mark>& mark) {
        return mark->lane == mark->event.context.anyone->serial && mark->passes_soon();
    };
    return marks && std::all_of(marks->begin(), marks->end(), has_passed);
}

void View::sync() const {
    if (block->is_private()) return order_host(*this, Access::keep);
    block->wait_on_host(Access::keep);
}

void View::lend(Stream& stream) const {
    order(stream, awaited_access());
    add_user(stream, lent_access());
    block->end_privacy();
    observe(Sight::lent, data + layout.low, layout.high - layout.low);
}

void View::lend_to_host() const {
    if (kind() == Kind::host) return;
    order_host(*this, awaited_access());
    // Whoever has the host pointer can start an asynchronous copy from it, on any stream.
    add_user(*block->context->anyone, Access::keep);
    block->end_privacy();
    if (!readonly) readiness::end(bytes());
}

void View::begin_use(Stream& stream, bool write) const {
    if (kind() == Kind::host) return;
    order(stream, write ? Access::read : Access::write);
    add_user(stream, Access::read);
}

}  // namespace interop
