#include "core/block/owner.h"

#include "core/block/resource.h"

namespace interop {

Owner Owner::resource(Resource& resource, bool stream_ordered, Foreign object) {
    Owner owner(Kind::resource, std::move(object));
    owner.resource_ = &resource;
    owner.stream_ordered_ = stream_ordered;
    return owner;
}

Resource* Owner::resource() const { return static_cast<Resource*>(resource_.get()); }

bool Owner::needs_interpreter() const {
    return resource_ ? resource()->needs_interpreter() : kind_ != Kind::resource && *this;
}

bool Owner::runs_unknown_code() const {
    if (resource_) return resource()->code == Resource::Code::unknown;
    return kind_ == Kind::object || kind_ == Kind::opaque;
}

}  // namespace interop
