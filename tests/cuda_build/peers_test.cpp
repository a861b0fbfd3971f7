// A mock communicator behind the real NCCL's header, library and error texts.

#include "backend/cuda/device/peers.h"

#include <gtest/gtest.h>
#include <nccl.h>

#include <cstring>
#include <future>

#include "cuda_build/mocks.h"

namespace turnout::testing {
namespace {

using namespace std::chrono_literals;
using cuda::device::Nccl;
using cuda::device::Peers;

static_assert(int{Nccl::kSuccess} == ncclSuccess && int{Nccl::kInProgress} == ncclInProgress);
static_assert(int{Nccl::kBytes} == ncclInt8 && sizeof(Nccl::Id) == sizeof(ncclUniqueId));
static_assert(sizeof(Nccl::Config) == offsetof(ncclConfig_t, splitShare));

struct MockCommunicator {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  std::string calls;
  std::atomic<ncclResult_t> state = ncclSuccess, state_after_group = ncclSuccess;
  std::atomic<bool> may_close = true;
  std::atomic<int> aborts = 0, destroys = 0, closing_device = -1;
};

MockCommunicator* mock = nullptr;

ncclResult_t note_call(const std::string& call) {
  EXPECT_EQ(mock->aborts + mock->destroys, 0) << call << " uses a communicator that is freed";
  mock->calls += call;
  return ncclSuccess;
}

ncclResult_t mock_join(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                       ncclConfig_t* config) {
  std::memcpy(&mock->config, config, config->size);
  *communicator = address<ncclComm>(1);
  note_call(id.internal[127] + std::to_string(rank) + "/" + std::to_string(ranks));
  return ncclInProgress;
}

ncclResult_t mock_state(ncclComm_t, ncclResult_t* state) {
  *state = mock->state;
  return note_call("");
}

ncclResult_t mock_start_group() { return note_call("("); }

ncclResult_t mock_end_group() {
  note_call(")");
  mock->state = mock->state_after_group.load();
  return ncclInProgress;
}

ncclResult_t mock_send(const void*, size_t bytes, ncclDataType_t, int peer, ncclComm_t,
                       cudaStream_t) {
  if (peer > 2) return ncclInvalidArgument;
  return note_call(std::to_string(bytes) + ">" + std::to_string(peer) + ";");
}

ncclResult_t mock_receive(void*, size_t bytes, ncclDataType_t, int peer, ncclComm_t, cudaStream_t) {
  return note_call(std::to_string(bytes) + "<" + std::to_string(peer) + ";");
}

ncclResult_t close_mock(std::atomic<int>& count) {
  int device = 0;
  cudaGetDevice(&device);
  mock->closing_device = device;
  while (!mock->may_close) std::this_thread::sleep_for(1ms);
  ++count;
  return ncclSuccess;
}

ncclResult_t mock_abort(ncclComm_t) { return close_mock(mock->aborts); }
ncclResult_t mock_destroy(ncclComm_t) { return close_mock(mock->destroys); }

TURNOUT_MOCK(ncclCommInitRankConfig, mock_join);
TURNOUT_MOCK(ncclCommGetAsyncError, mock_state);
TURNOUT_MOCK(ncclGroupStart, mock_start_group);
TURNOUT_MOCK(ncclGroupEnd, mock_end_group);
TURNOUT_MOCK(ncclSend, mock_send);
TURNOUT_MOCK(ncclRecv, mock_receive);
TURNOUT_MOCK(ncclCommAbort, mock_abort);
TURNOUT_MOCK(ncclCommDestroy, mock_destroy);

class NcclPeers : public ::testing::Test {
 protected:
  void SetUp() override {
    mock = new MockCommunicator;
    cudaSetDevice(3);
    Nccl::Id id{};
    id.back() = 'x';
    ASSERT_EQ(text_of(peers->join(id, 1, 3, 12)), "");
  }

  void TearDown() override {
    peers.reset();
    wait_for_closing();
    EXPECT_EQ(mock->aborts + mock->destroys, 1);
    EXPECT_EQ(mock->closing_device, 3);
    cudaSetDevice(0);
  }

  static void wait_for_closing() {
    for (int i = 0; i < 5000 && mock->aborts + mock->destroys == 0; ++i) {
      std::this_thread::sleep_for(1ms);
    }
  }

  std::string exchange(const std::vector<cuda::PeerTransfer>& transfers) {
    return text_of(peers->exchange(transfers, nullptr));
  }

  std::unique_ptr<Peers> peers = std::make_unique<Peers>();
};

TEST_F(NcclPeers, NcclReadsOurConfiguration) {
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER, &config = mock->config;
  EXPECT_EQ(mock->calls, "x1/3");
  EXPECT_EQ(config.magic, defaults.magic);
  EXPECT_EQ(config.version, NCCL_VERSION(2, 17, 0));
  EXPECT_EQ(config.blocking, 0);
  EXPECT_EQ(config.cgaClusterSize, 2);
  EXPECT_EQ(config.minCTAs, defaults.minCTAs);
  EXPECT_EQ(config.maxCTAs, 8);
  EXPECT_EQ(config.netName, defaults.netName);
}

TEST_F(NcclPeers, AnExchangeIsOneGroupWithoutItsEmptyMessages) {
  EXPECT_EQ(exchange({{true, 0, address(1), Index{5} << 30},
                      {true, 2, address(2), 0},
                      {false, 2, address(3), 8}}),
            "");
  EXPECT_EQ(mock->calls, "x1/3(5368709120>0;8<2;)");
}

TEST_F(NcclPeers, AFailureEndsTheGroupAndLeavingThenAborts) {
  EXPECT_PRED2(mentions, exchange({{true, 9, address(1), 8}, {false, 2, address(2), 8}}).c_str(),
               "NCCL: invalid argument");
  EXPECT_EQ(mock->calls, "x1/3()");
  peers.reset();
  wait_for_closing();
  EXPECT_EQ(mock->aborts, 1);
}

TEST_F(NcclPeers, ACheckReportsAPeerThatWasLost) {
  EXPECT_EQ(text_of(peers->check()), "");
  mock->state = ncclRemoteError;
  EXPECT_PRED2(mentions, peers->check(), "NCCL: remote process exited");
}

TEST_F(NcclPeers, AnotherThreadAbortsAnExchangeThatIsBlocked) {
  mock->state_after_group = ncclInProgress;
  mock->may_close = false;
  auto blocked =
      std::async(std::launch::async, [&] { return exchange({{true, 0, address(1), 8}}); });
  EXPECT_EQ(blocked.wait_for(50ms), std::future_status::timeout);
  EXPECT_EQ(text_of(peers->check()), "");
  peers->abort();
  peers->abort();
  EXPECT_PRED2(mentions, blocked.get().c_str(), "aborted");
  mock->may_close = true;
  wait_for_closing();
  EXPECT_PRED2(mentions, peers->check(), "aborted");
  EXPECT_PRED2(mentions, exchange({}).c_str(), "aborted");
  EXPECT_EQ(mock->aborts, 1);
}

TEST_F(NcclPeers, LeavingReturnsAtOnceAndDestroysWhenAllIsSent) {
  EXPECT_EQ(exchange({{true, 0, address(1), 8}}), "");
  events_are_done = false;
  peers.reset();
  std::this_thread::sleep_for(50ms);
  EXPECT_EQ(mock->aborts + mock->destroys, 0);
  events_are_done = true;
  wait_for_closing();
  EXPECT_EQ(mock->destroys, 1);
}

TEST_F(NcclPeers, AProcessThatExitsFinishesLeavingFirst) {
  const auto leave_and_exit = [&] {
    events_are_done = false;
    peers.reset();
    std::thread([] {
      std::this_thread::sleep_for(100ms);
      std::fputs("sent", stderr);
      events_are_done = true;
    }).detach();
    std::exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(leave_and_exit(), ::testing::ExitedWithCode(0), "sent");
}

}  // namespace
}  // namespace turnout::testing
