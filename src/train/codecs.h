#pragma once

#include "train/options.h"

// How each kind of setting is read from text and shown as text.

namespace turnout::codec {

Setting::Codec whole(Index& target, Index lowest, Index highest = Index{1} << 40);
/// From `lowest`, and below `limit`.
Setting::Codec real(double& target, double lowest, double limit = 1e30);
Setting::Codec positive(double& target);
Setting::Codec flag(bool& target);
Setting::Codec path(std::string& target);
Setting::Codec paths(std::vector<std::string>& target);
Setting::Codec choice(std::string& target, const std::vector<std::string>& choices);
Setting::Codec float_type(DType& target);
/// Seconds, as 90, 90s, 3m, 2h, 1d or 1:30:00.
Setting::Codec duration(double& target);
/// Bytes, as 1000, 500MB or 8GiB.
Setting::Codec size(Index& target);

}  // namespace turnout::codec
