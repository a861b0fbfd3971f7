// An event file is a sequence of TFRecords, each of which holds one protobuf Event:
//   length (8 bytes) | masked_crc(length) | event | masked_crc(event)
// So few of protobuf's fields are needed that they are written directly. The tests read them back
// with TensorBoard itself.

#include "run/metrics/event_file.h"

#include <fmt/format.h>

#include <bit>
#include <chrono>
#include <cmath>

namespace turnout {
namespace {

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };
enum EventField : std::uint8_t {
  kWallTime = 1,
  kStep = 2,
  kFileVersion = 3,
  kSummary = 5,
  kSessionLog = 7
};

template <class Number>
std::string bytes_of(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// A varint has seven bits in each byte, lowest first; the top bit says that another byte follows.
std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes += static_cast<char>(value);
}

std::string field(int number, WireType type, const std::string& value) {
  return varint(number << 3 | type) + (type == kBytes ? varint(value.size()) : "") + value;
}

// TFRecord's checksum is rotate_right(CRC-32C(bytes), 15) + 0xa282ead8.
std::string masked_crc(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
  }
  return bytes_of(std::rotr(~crc, 15) + 0xa282ead8U);
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads files in the order of their names, so a count orders those of one second.
Path next_event_file(const Path& folder) {
  std::filesystem::create_directories(folder);
  const auto earlier = std::distance(std::filesystem::directory_iterator(folder), {});
  return folder / fmt::format("events.out.tfevents.{:.0f}.{:04}", std::floor(wall_time()), earlier);
}

// A scalar is one entry of Summary.value (field 1), with a tag (1) and a simple_value (2).
std::string scalar(const std::string& tag, double value) {
  return field(1, kBytes,
               field(1, kBytes, tag) + field(2, kFixed32, bytes_of(static_cast<float>(value))));
}

}  // namespace

EventFile::EventFile(const Path& folder, Index after_step)
    : file_(next_event_file(folder), OutputFile::Mode::append) {
  write_event(0, field(kFileVersion, kBytes, "brain.Event:2"));
  constexpr int kStart = 1;
  write_event(after_step + 1, field(kSessionLog, kBytes, field(1, kVarint, varint(kStart))));
}

void EventFile::append(const StepScalars& scalars) {
  std::string summary;
  for (const auto& [name, value] : scalars.values) summary += scalar(name, value);
  write_event(scalars.step, field(kSummary, kBytes, summary));
}

void EventFile::write_event(Index step, const std::string& body) {
  const std::string event = field(kWallTime, kFixed64, bytes_of(wall_time())) +
                            field(kStep, kVarint, varint(step)) + body;
  const std::string length = bytes_of<std::uint64_t>(event.size());
  file_.write(length + masked_crc(length) + event + masked_crc(event));
}

}  // namespace turnout
