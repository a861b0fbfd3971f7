#include <algorithm>
#include <deque>

#include "comm/collectives.h"
#include "core/error.h"
#include "core/interruption.h"
#include "core/progress.h"
#include "hf/weights/tensor_files.h"

namespace turnout {
namespace {

constexpr Index kRoundElements = Index{1} << 19;
constexpr Index kMostTensorsInAShard = 200'000;  // So that its header is within the format's limit.

// One file, and how far it has got.
struct Shard {
  std::string name{}, checksum{};
  std::vector<const StoredTensor*> tensors{};
  std::vector<SafetensorsWriter::Entry> entries{};
  std::size_t next = 0;
  Index done = 0;  // Elements of that tensor.

  bool is_finished() const { return next == tensors.size(); }

  // The offsets, in its parameter, of the next piece.
  Range piece() const {
    const StoredTensor& tensor = *tensors[next];
    return {tensor.offset + done, std::min(kRoundElements, tensor.shape.elements() - done)};
  }

  /// Returns the bytes of the tensor that it thereby finishes, if any.
  Index advance() {
    done += piece().count;
    if (done < tensors[next]->shape.elements()) return 0;
    done = 0;
    return entries[next++].bytes();
  }
};

std::vector<Shard> cut_into_shards(const std::vector<StoredTensor>& tensors, std::string_view stem,
                                   StoredType type, Index shard_bytes) {
  std::vector<Shard> shards(1);
  for (Index in_shard = 0; const StoredTensor& tensor : tensors) {
    const bool stays_f32 =
        tensor.parameter != nullptr && tensor.parameter->role == Role::balancing_bias;
    const SafetensorsWriter::Entry entry{
        tensor.name, tensor.shape, stays_f32 ? StoredType::f32 : tensor.type.value_or(type),
        tensor.copied_from != nullptr ? &tensor.copied_from->entries().at(tensor.name) : nullptr};
    if ((in_shard > 0 && entry.bytes() > shard_bytes - in_shard) ||
        std::ssize(shards.back().entries) == kMostTensorsInAShard) {
      shards.emplace_back();
      in_shard = 0;
    }
    shards.back().tensors.push_back(&tensor);
    shards.back().entries.push_back(entry);
    in_shard += entry.bytes();
  }
  for (std::size_t i = 0; i < shards.size(); ++i) {
    shards[i].name = shards.size() == 1
                         ? single_file({}, stem).string()
                         : fmt::format("{}-{:05}-of-{:05}.safetensors", stem, i + 1, shards.size());
  }
  return shards;
}

// `positions` are within the part of the parameter that this rank stores.
Tensor owned_on_host(const StoredTensor& tensor, Range positions, std::vector<std::byte>& room) {
  const Index first = positions.first - tensor.parameter->owned.first;
  if (tensor.read_owned) return tensor.read_owned({first, positions.count}, room);
  return tensor.parameter->on_host(tensor.owned.slice(0, first, positions.count), room);
}

// Frozen weights and quantised moments have no f32 copy.
Tensor as_f32(const Tensor& values, const std::optional<FieldCodec>& codec,
              std::vector<float>& room) {
  if (values.dtype() == DType::f32) return values;
  room.resize(values.elements());
  if (codec) {
    std::ranges::transform(std::span(values.data<std::uint16_t>(), room.size()), room.begin(),
                           codec->get);
  } else {
    std::ranges::transform(std::span(values.data<Bf16>(), room.size()), room.begin(),
                           [](Bf16 value) { return value.widen(); });
  }
  return {room.data(), DType::f32, values.shape()};
}

// Rank r writes shard r. In each round, every unfinished shard gets one piece.
class ShardWave {
 public:
  ShardWave(Communicator& comm, std::span<Shard> shards, ProgressBar& bar)
      : comm_(comm),
        shards_(shards),
        bar_(bar),
        own_(comm.rank() < std::ssize(shards) ? &shards[comm.rank()] : nullptr) {}

  void write(const Path& folder) {
    const PageCache cache = comm_.is_for_background() ? PageCache::bypassed : PageCache::used;
    if (own_ != nullptr) attempt([&] { file_.emplace(folder / own_->name, own_->entries, cache); });
    while (!std::ranges::all_of(shards_, &Shard::is_finished)) take_round();
    if (own_ != nullptr) attempt([&] { own_->checksum = file_->finish(); });
    collectively(comm_, "saving", [&] {
      if (error_) std::rethrow_exception(error_);
    });
  }

 private:
  // After an error the rank goes on taking part, so that the others are not left waiting.
  void attempt(FunctionRef<void()> work) {
    try {
      if (!error_) work();
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
  }

  void take_round() {
    check_interruption();
    Exchange exchange{.name = "saving", .channel = Channel::weights};
    std::deque<std::vector<float>> widened;
    std::deque<std::vector<std::byte>> downloaded;
    Tensor whole;  // This rank's own piece, if it has all of it and the file has it in that order.
    for (Index writer = 0; writer < std::ssize(shards_); ++writer) {
      const Shard& shard = shards_[writer];
      if (shard.is_finished()) continue;
      const StoredTensor& tensor = *shard.tensors[shard.next];
      if (!tensor.is_held_by_ranks()) continue;
      const Range mine = tensor.parameter->placement.owned_among(comm_.rank(), shard.piece());
      if (mine.count == 0) continue;
      const bool is_own = writer == comm_.rank();
      const Tensor part =
          as_f32(owned_on_host(tensor, mine, is_own ? own_room_ : downloaded.emplace_back()),
                 tensor.codec, widened.emplace_back());
      if (is_own && mine.count == shard.piece().count && tensor.transposed.ndim() == 0) {
        whole = part;
      } else {
        exchange.sends.push_back({writer, part});
      }
    }
    const bool writes = own_ != nullptr && !own_->is_finished();
    if (writes && !whole && own_->tensors[own_->next]->is_held_by_ranks())
      exchange.receives = parts_of_piece();
    comm_.run(exchange);
    if (writes) attempt([&] { whole ? append(whole) : append(exchange.receives); });
    for (Shard& shard : shards_) {
      if (!shard.is_finished()) bar_.advance(shard.advance());
    }
  }

  const Placement& own_placement() const { return own_->tensors[own_->next]->parameter->placement; }

  std::vector<Message> parts_of_piece() {
    arrived_.resize(own_->piece().count);
    std::vector<Message> parts;
    const Range ranks = own_placement().ranks();
    for (Index rank = ranks.first, at = 0; rank < ranks.end(); ++rank) {
      const Index count = own_placement().owned_among(rank, own_->piece()).count;
      if (count > 0) parts.push_back({rank, {arrived_.data() + at, DType::f32, {count}}});
      at += count;
    }
    return parts;
  }

  void append(const Tensor& piece) {
    file_->append(own_->entries[own_->next], std::span(piece.data<float>(), piece.elements()));
  }

  void append(const std::vector<Message>& parts) {
    const Range piece = own_->piece();
    const StoredTensor& tensor = *own_->tensors[own_->next];
    if (tensor.copied_from != nullptr) {
      std::string bytes(piece.count, '\0');
      tensor.copied_from->file().read(
          tensor.copied_from->entries().at(tensor.name).offset + piece.first, piece.count,
          bytes.data());
      return file_->append_bytes(bytes);
    }
    if (parts.size() == 1 && tensor.transposed.ndim() == 0) return append(parts[0].data);
    const Index first = piece.first - std::ssize(in_order_);
    in_order_.resize(piece.end() - first);
    if (tensor.produce) tensor.produce(piece.first, std::span(in_order_).last(piece.count));
    for (const Message& part : parts) {
      const Range positions = own_placement().owned_among(part.peer, piece);
      own_placement().stored(part.peer).for_each_run(positions, [&](Range run, Index offset) {
        std::copy_n(part.data.data<float>() + (run.first - positions.first), run.count,
                    in_order_.begin() + (offset - first));
      });
    }
    const Shape& matrix = tensor.transposed;
    const Index block = matrix.ndim() > 0 ? matrix.elements() : 0, size = std::ssize(in_order_);
    const auto ready = std::span(in_order_).first(block > 0 ? size / block * block : size);
    for (Index at = 0; block > 0 && at < std::ssize(ready); at += block)
      transpose(ready.subspan(at, block), matrix[0], matrix[1]);
    file_->append(own_->entries[own_->next], ready);
    in_order_.erase(in_order_.begin(), in_order_.begin() + std::ssize(ready));
  }

  Communicator& comm_;
  std::span<Shard> shards_;
  ProgressBar& bar_;
  Shard* own_;
  std::optional<SafetensorsWriter> file_;
  std::vector<std::byte> own_room_;
  std::vector<float> arrived_;
  std::vector<float> in_order_;  // Between pieces, the start of a matrix that is to be transposed.
  std::exception_ptr error_;
};

Index bytes_in(const std::vector<Shard>& shards) {
  Index total = 0;
  for (const Shard& shard : shards) {
    for (const SafetensorsWriter::Entry& entry : shard.entries) total += entry.bytes();
  }
  return total;
}

void write_index_of(const std::vector<Shard>& shards, const Path& index) {
  std::map<std::string, std::string> shard_of;
  for (const Shard& shard : shards) {
    for (const SafetensorsWriter::Entry& entry : shard.entries) shard_of[entry.name] = shard.name;
  }
  write_index(index, shard_of, bytes_in(shards));
}

}  // namespace

void produce_from(std::vector<StoredTensor>& tensors, FunctionRef<bool(const Parameter&)> is_chosen,
                  const std::function<ValueReader(const Parameter&)>& reader_of) {
  const auto current = std::make_shared<std::pair<const Parameter*, ValueReader>>();
  for (StoredTensor& tensor : tensors) {
    if (!is_chosen(*tensor.parameter)) continue;
    tensor.produce = [=, parameter = tensor.parameter](Index first, std::span<float> values) {
      if (current->first != parameter) *current = {parameter, reader_of(*parameter)};
      current->second(first, values);
    };
  }
}

Writers write_tensor_files(Communicator& comm, const Path& folder, std::string_view stem,
                           const std::vector<StoredTensor>& tensors, StoredType type,
                           Index shard_bytes) {
  std::vector<Shard> shards = cut_into_shards(tensors, stem, type, shard_bytes);
  const Index count = std::ssize(shards);
  ProgressBar bar("writing " + single_file({}, stem).string(), bytes_in(shards),
                  ProgressUnit::bytes);
  for (Index first = 0; first < count; first += comm.ranks()) {
    ShardWave(comm, std::span(shards).subspan(first, std::min(comm.ranks(), count - first)), bar)
        .write(folder);
  }
  on_rank0(comm, "saving", [&] {
    if (count > 1) write_index_of(shards, index_file(folder, stem));
  });
  Writers writers;
  for (Index i = 0; i < count; ++i)
    writers[shards[i].name] = {i % comm.ranks(), shards[i].checksum};
  return writers;
}

}  // namespace turnout
