#include "ops/backend.h"

#include <stdexcept>

namespace turnout {

PeerGroup::Id Backend::new_group_id() { throw std::logic_error("this back end has no peers"); }

std::unique_ptr<PeerGroup> Backend::join_group(const PeerGroup::Id& /*id*/, Index /*rank*/,
                                               Index /*ranks*/) {
  throw std::logic_error("this back end has no peers");
}

}  // namespace turnout
