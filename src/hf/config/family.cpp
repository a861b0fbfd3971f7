#include "hf/config/family.h"
#include <algorithm>

namespace turnout {

const std::vector<Family>& Family::all() {
  static const std::vector<Family> list{
#define TURNOUT_FAMILY(name) families::name(),
#include "families.inc"
#undef TURNOUT_FAMILY
  };
  return list;
}

const Family* Family::wrapped_by(std::string_view wrapper_name) {
  const auto found = std::ranges::find_if(all(), [&](const Family& each) {
    return each.wrapper && each.wrapper->name == wrapper_name;
  });
  return found == all().end() ? nullptr : &*found;
}

const Family* Family::find(std::string_view name) {
  const auto found = std::ranges::find(all(), name, &Family::name);
  return found == all().end() ? nullptr : &*found;
}

}  // namespace turnout
