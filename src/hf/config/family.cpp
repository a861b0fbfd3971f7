#include "hf/config/family.h"
#include <algorithm>

namespace turnout {

namespace families {
#define TURNOUT_FAMILY(name) Family name();
#include "families.inc"
#undef TURNOUT_FAMILY
}  // namespace families

const std::vector<Family>& Family::all() {
  static const std::vector<Family> list{
#define TURNOUT_FAMILY(name) families::name(),
#include "families.inc"
#undef TURNOUT_FAMILY
  };
  return list;
}

const Family* Family::find(std::string_view name) {
  const auto found = std::ranges::find(all(), name, &Family::name);
  return found == all().end() ? nullptr : &*found;
}

}  // namespace turnout
