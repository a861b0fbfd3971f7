#include <cmath>

#include "data/find_files.h"
#include "data/token_file.h"
#include "io/atomic.h"
#include "io/safetensors.h"
#include "run/replace_folder.h"
#include "settings/given.h"
#include "support/reference.h"
#include "support/scratch.h"

namespace turnout::testing {
namespace {

using namespace std::string_literals;

class Readers : public ScratchTest {
 protected:
  Path safetensors(const std::string& header, const std::string& data) const {
    const Index length = std::ssize(header);
    return write("x.safetensors",
                 std::string(reinterpret_cast<const char*>(&length), 8) + header + data);
  }

  void read_pair(const SafetensorsReader& file, const std::string& name) {
    file.check(name, {2});
    file.read(name, 0, values);
  }

  void write_pair(const Path& path) const {
    const SafetensorsWriter::Entry entry{"a", {2}, StoredType::f32};
    SafetensorsWriter file(path, {entry});
    file.append(entry, values);
    file.finish();
  }

  std::vector<float> values{0, 0};
};

TEST_F(Readers, SafetensorsConvertsHalfPrecision) {
  const SafetensorsReader file(
      safetensors(R"({"h": {"dtype": "F16", "shape": [2], "data_offsets": [4, 8]},
                      "b": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}})",
                  "\xc0\x3f\x00\xc0\x00\x3e\x01\x80"s));
  read_pair(file, "b");
  EXPECT_EQ(values, (std::vector<float>{1.5, -2}));
  read_pair(file, "h");
  EXPECT_EQ(values, (std::vector<float>{1.5, -0x1p-24}));
}

TEST_F(Readers, SafetensorsIsRefusedWhereverItIsCut) {
  write_pair(folder / "whole");
  const std::string whole = read(folder / "whole");
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_TRUE(refuses([&] { SafetensorsReader(write("cut", whole.substr(0, size))); }, "cut: "));
  }
}

TEST_F(Readers, SafetensorsFaultsAreNamed) {
  const auto reading = [&](const std::string& entry, const std::string& data) {
    return [=, this] { read_pair(SafetensorsReader(safetensors("{" + entry + "}", data)), "a"); };
  };
  const auto entry = [](const char* dtype, const char* shape, const char* range) {
    return R"("a": {"dtype": ")"s + dtype + R"(", "shape": )" + shape + R"(, "data_offsets": )" +
           range + "}";
  };
  const std::string zeros(8, '\0');
  const std::string good = entry("F32", "[2]", "[0, 8]");
  EXPECT_TRUE(refuses(reading(entry("F32", "[1, 2]", "[0, 8]"), zeros), "a has shape [1, 2]"));
  EXPECT_TRUE(refuses(reading(entry("I32", "[2]", "[0, 8]"), zeros), "stored as I32"));
  EXPECT_TRUE(refuses(reading(entry("F16", "[2]", "[0, 8]"), zeros), "size of a"));
  EXPECT_TRUE(refuses(reading(entry("F32", "[-2]", "[0, 8]"), zeros), "malformed"));
  EXPECT_TRUE(refuses(reading(entry("F32", "[2]", "[8, 0]"), zeros), "malformed"));
  EXPECT_TRUE(refuses(reading(entry("F32", "[2]", "[4, 12]"), zeros + "1234"), "gaps"));
  EXPECT_TRUE(refuses(reading(R"("a": 3)", ""), "malformed"));
  EXPECT_TRUE(refuses(reading(good + "," + good, zeros), "twice"));
  EXPECT_TRUE(refuses(reading(good, std::string(8, '\xff')), "NaN"));
  EXPECT_TRUE(refuses(reading("", ""), "a is missing"));
  EXPECT_TRUE(refuses(reading("\"a\":" + std::string(100000, '['), ""), "nests"));
}

TEST_F(Readers, AFailedReplacementLeavesTheOldFolder) {
  write("target/file", "old");
  values[1] = INFINITY;
  const auto fill = [&](const Path& staging) { write_pair(staging / "file"); };
  Communicator alone;
  EXPECT_THROW(replace_folder(alone, folder / "target", fill), std::runtime_error);
  EXPECT_EQ(read(folder / "target/file"), "old");
  replace_folder(alone, folder / "target",
                 [](const Path& staging) { write_file(staging / "new", "1"); });
  EXPECT_EQ(find_files({folder}, ""), std::vector<Path>{folder / "target/new"});
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
}

TEST_F(Readers, TokenFilesGiveTheirTokens) {
  const auto tokens_in = [&](const std::string& name, const std::string& bytes) {
    const TokenFile file(write(name, bytes), 200000);
    std::vector<Index> tokens(file.size());
    file.read(0, tokens);
    return tokens;
  };
  EXPECT_EQ(tokens_in("a.txt", "a\r\n\xc3\xa9"), (std::vector<Index>{97, 13, 10, 195, 169}));
  EXPECT_EQ(tokens_in("b.bin", shard_of<std::uint16_t>({0, 65535})),
            (std::vector<Index>{0, 65535}));
  EXPECT_EQ(tokens_in("c", shard_of<std::uint32_t>({151935, 1})), (std::vector<Index>{151935, 1}));
}

TEST_F(Readers, TokenFileFaultsAreNamed) {
  const auto opening = [&](const std::string& name, const std::string& bytes) {
    return [=, this] { TokenFile(write(name, bytes), 300); };
  };
  const std::string shard = shard_of<std::uint16_t>({1, 2, 3});
  EXPECT_TRUE(refuses(opening("a.bin", shard.substr(0, 1029)), "truncated"));
  EXPECT_TRUE(refuses(opening("a.bin", shard.substr(0, 10)), "truncated"));
  EXPECT_TRUE(refuses(opening("a.bin", shard + "xx"), "damaged"));
  EXPECT_TRUE(refuses(opening("a.bin", shard.substr(1024)), "no llm.c header"));
  EXPECT_TRUE(refuses(opening("a.bin", std::string(shard).replace(4, 1, "\x09")), "version 9"));
  EXPECT_TRUE(refuses(opening("a.bin", shard_of<std::uint16_t>({1, 300})), "token 1 is 300"));
  EXPECT_TRUE(refuses(opening("a.txt", "\xff\xfeh\0i\0"s), "UTF-16"));
  EXPECT_TRUE(refuses(opening("a.txt", "h\0i\0"s), "byte 1 is zero"));
  EXPECT_TRUE(refuses(opening("a.txt", "\x1f\x8b\x08\0"s), "compressed"));
  EXPECT_TRUE(refuses(opening("a.tokens", "text"), "did not write this"));
}

TEST_F(Readers, ATokenFileThatChangesIsRefusedUnlessItWasKept) {
  TokenFile kept(write("a.txt", "abcd"), 256);
  const TokenFile on_disk = kept;
  kept.keep_in_memory();
  write("a.txt", "");
  Index token = 0;
  EXPECT_TRUE(refuses([&] { on_disk.read(3, {&token, 1}); }, "a.txt: it changed"));
  kept.read(3, {&token, 1});
  EXPECT_EQ(token, 'd');
}

TEST_F(Readers, AMappingOfAShortenedFileFailsWithoutASignal) {
  const Path path = write("long", std::string(100000, 'a') + "bc");
  const FileMapping mapping(InputFile(path).descriptor().number(), 100002);
  std::string end = "..";
  if (!mapping.copy(100000, 2, end.data())) GTEST_SKIP() << "this kernel cannot check pages";
  EXPECT_EQ(end, "bc");
  std::filesystem::resize_file(path, 10);
  EXPECT_FALSE(mapping.copy(100000, 2, end.data()));
}

TEST_F(Readers, ARunFileMayUseTomlsOwnDatesAndTimes) {
  EXPECT_EQ(read_settings(write("run.toml", "chat_date = 2025-01-31\ntime_limit = 01:30:00")),
            (Settings{{"chat_date", "2025-01-31"}, {"time_limit", "01:30:00"}}));
}

TEST_F(Readers, FoldersAndPatternsAreSorted) {
  const Path b = write("b.txt", ""), a = write("a/z.txt", ""), odd = write("c[1].md", "");
  write(".git/config", "");
  write("runs/a/metrics.jsonl", "");
  EXPECT_EQ(find_files({folder}, "data"), (std::vector{a, b, odd}));
  EXPECT_EQ(find_files({odd, folder / "*.txt"}, "data"), (std::vector{odd, b}));
  EXPECT_TRUE(refuses([&] { find_files({b, folder / "*.bin"}, "data"); }, "data: no file"));
}

}  // namespace
}  // namespace turnout::testing
