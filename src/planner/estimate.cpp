#include "planner/estimate.h"

#include <ranges>

#include "nn/moe/expected_load.h"

namespace turnout {
namespace {

constexpr double kF32Bytes = size_of(DType::f32);

double real(Index count) { return static_cast<double>(count); }

// Returns the entry, which `make` gives if it is new.
template <class Map, class Make>
const Map::mapped_type& remembered(Map& map, const typename Map::key_type& key, const Make& make) {
  const auto found = map.find(key);
  return (found != map.end() ? found : map.emplace(key, make()).first)->second;
}

}  // namespace

Estimator::Estimator(const PlannerConfig& config, const ModelSpec& spec, const Resources& resources)
    : config_(config),
      spec_(spec),
      resources_(resources),
      model_(parameters_, spec),
      costs_(model_, spec, config.precision, resources.speeds(config)) {
  std::vector<Piece> all(spec.layer_count() + 2);
  for (const auto* nodes : {&model_.graph().nodes, &model_.graph().mtp_nodes}) {
    for (const NodeId node : *nodes) {
      const bool is_in_layer = node.is_in_block() && node.layer < spec.layer_count();
      const bool is_first = node.type->position == NodeType::Position::first_stage;
      Piece& piece = is_in_layer ? all[node.layer + 1] : is_first ? all.front() : all.back();
      piece.nodes.emplace_back(node, NodeProfile::of(node, parameters_, spec, config.precision));
      piece.flops += model_.flops({Phase::forward, node}, config.longest_sequence());
      piece.is_block = is_in_layer;
    }
  }
  pieces_.push_back(all.front());
  for (const Piece& block : std::span(all).subspan(1, spec.layer_count())) {
    const auto same = std::ranges::find_if(pieces_, [&](const Piece& known) {
      return known.is_block && known.flops == block.flops &&
             std::ranges::equal(std::views::values(known.nodes), std::views::values(block.nodes));
    });
    piece_of_layer_.push_back(same - pieces_.begin());
    if (same == pieces_.end()) pieces_.push_back(block);
  }
  pieces_.push_back(all.back());
}

Index Estimator::tokens_of(const LayoutChoice& choice) const {
  return ceil_div(choice.microbatch * config_.longest_sequence(), choice.context);
}

// Scoring sends four micro-batches for each stage through a pipeline at a time.
Index Estimator::microbatches_of(const LayoutChoice& choice) const {
  return config_.trains() ? config_.batch / choice.microbatch / choice.data_parallel_size()
                          : 4 * choice.stages();
}

const TokenLoad& Estimator::load_of(const LayoutChoice& choice) {
  const Index ranks = choice.mesh.size(Axis::expert), experts = spec_.moe.experts;
  return remembered(loads_, {ranks, tokens_of(choice)}, [&] {
    if (ranks == 1 || spec_.moe_layer_count() == 0) return TokenLoad();
    return balanced_load({0, experts, ceil_div(experts, ranks)}, spec_.moe.router.training,
                         config_.parallel.dispatcher, ranks, 0, tokens_of(choice));
  });
}

const std::vector<Estimator::Stage>& Estimator::stages_of(const LayoutChoice& choice) {
  return remembered(stages_, {choice.stages(), choice.chunks}, [&] {
    const Pipeline pipeline = pipeline_of(choice, config_, spec_, model_);
    std::vector<Stage> all(pipeline.stages, {.pieces = std::vector<double>(pieces_.size())});
    std::vector<double> in_part(pipeline.parts());
    for (Index layer = 0; layer < spec_.blocks(); ++layer) {
      const Index part = pipeline.part_of_layer(layer);
      Stage& stage = all[part % pipeline.stages];
      if (layer < spec_.layer_count()) ++stage.pieces[piece_of_layer_[layer]];
      ++stage.blocks;
      stage.blocks_in_chunk = std::max(stage.blocks_in_chunk, ++in_part[part]);
    }
    all.front().pieces.front() = all.back().pieces.back() = 1;
    std::vector<Stage> distinct;
    for (Index number = 0; Stage& stage : all) {
      stage.first = number++;
      const auto same = std::ranges::find(distinct, stage.pieces, &Stage::pieces);
      same == distinct.end() ? distinct.push_back(stage) : void(++same->alike);
    }
    return distinct;
  });
}

Estimator::PassCost Estimator::pass_cost(const Piece& piece, const LayoutChoice& choice) {
  const Index expert_ranks = choice.mesh.size(Axis::expert);
  const RankShare share{.tokens = tokens_of(choice),
                        .positions = config_.longest_sequence(),
                        .context = choice.context,
                        .experts = ceil_div(spec_.moe.experts, expert_ranks),
                        .expert_ranks = expert_ranks,
                        .remat = choice.remat,
                        .experts_on_host = resources_.experts_on_host};
  const TokenLoad load = load_of(choice);
  PassCost cost;
  const auto add = [&](const Action& action, const NodeProfile& profile) {
    const TransferCost within = costs_.transfer(
        real(share.tokens) * model_.context_bytes(action, choice.context, config_.precision),
        costs_.neighbours(choice.context));
    const double seconds = costs_.compute_seconds(action, profile, share);
    cost.compute += seconds + within.link() + within.processor;
    if (action.phase == Phase::backward_weights) cost.weight_gradients += seconds;
    if (expert_ranks == 1 || !action.all_to_all().starts || !spec_.is_moe(action.node.layer))
      return;
    cost.all_to_all +=
        costs_.transfer(real(model_.sent_bytes(action, load, expert_ranks, config_.precision)),
                        costs_.neighbours(expert_ranks));
  };
  for (const auto& [node, profile] : piece.nodes) {
    add({Phase::forward, node}, profile);
    if (!config_.trains()) continue;
    if (choice.remat.layers && node.type->is_recomputed) add({Phase::recompute, node}, profile);
    add({Phase::backward_input, node}, profile);
    if (node.type->defers_weight_gradient) add({Phase::backward_weights, node}, profile);
  }
  return cost;
}

const std::vector<Estimator::PassCost>& Estimator::pass_costs(const LayoutChoice& choice) {
  return remembered(pass_costs_,
                    {tokens_of(choice), choice.context, choice.mesh.size(Axis::expert),
                     choice.remat.save_factor, choice.remat.layers},
                    [&] {
                      std::vector<PassCost> all;
                      all.reserve(pieces_.size());
                      for (const Piece& piece : pieces_) all.push_back(pass_cost(piece, choice));
                      return all;
                    });
}

// A rank uses its own experts or all of a dense matrix, stores an FSDP shard of that, and owns a
// ZeRO-1 slice of the shard.
void Estimator::add_weights(NodeId node, const WeightSum& whole, bool are_experts, const Mesh& mesh,
                            WeightCost& cost) const {
  constexpr std::array kShardAxes{Axis::fsdp};
  constexpr std::array kReplicaAxes{Axis::data, Axis::expert};
  if (whole.bytes == 0) return;
  const Index experts = spec_.moe.experts;
  const double used =
      are_experts ? real(ceil_div(experts, mesh.size(Axis::expert))) / real(experts) : 1;
  const Peers shards = costs_.peers_along(mesh, kShardAxes);
  const Peers replicas =
      costs_.peers_along(mesh, std::span(kReplicaAxes).first(are_experts ? 1 : 2));
  const double stored = used / real(shards.count() + 1),
               owned = stored / real(replicas.count() + 1);
  const double trained = config_.trains() ? whole.trained : 0;
  const double element = real(size_of(config_.precision));
  const bool is_on_host = are_experts && resources_.experts_on_host;

  const int gathers = (node.type->reads_weights_forward ? 1 : 0) +
                      (config_.trains() && node.type->reads_weights_backward ? 1 : 0);
  for (int i = 0; i < gathers; ++i)
    cost.each_pass += costs_.transfer((used - stored) * whole.bytes, shards);
  cost.each_pass += costs_.reduction((used - stored) * kF32Bytes * trained, shards);
  cost.reduction += costs_.reduction((stored - owned) * kF32Bytes * trained, replicas);
  cost.all_gather += costs_.transfer((stored - owned) * element * trained, replicas);
  cost.update += costs_.update_seconds(owned * trained, is_on_host);

  if (is_on_host) return;
  const double master = config_.precision == DType::f32 ? 0 : kF32Bytes;
  cost.gradient_bytes += stored * kF32Bytes * trained;
  cost.bytes +=
      stored * (whole.bytes + kF32Bytes * trained) +
      owned * trained * (master + real(Optimizer::state_bytes_per_element(config_.moments)));
  const auto buffer = [&](int use) -> double& {
    return cost.buffers[use * kFsdpBuffers + node.type->fsdp_buffer];
  };
  buffer(3) += (stored - owned) * kF32Bytes * trained;
  if (shards.count() == 0) return;
  buffer(0) += used * whole.bytes;
  // The whole gradient, and the terms of its shard.
  buffer(node.type->defers_weight_gradient ? 2 : 1) += 2 * used * kF32Bytes * trained;
}

const std::vector<Estimator::WeightCost>& Estimator::weight_costs(const Mesh& mesh) {
  return remembered(weight_costs_, mesh.sizes, [&] {
    std::vector<WeightCost> all(pieces_.size());
    for (std::size_t i = 0; i < all.size(); ++i) {
      for (const auto& [node, profile] : pieces_[i].nodes) {
        add_weights(node, profile.dense, false, mesh, all[i]);
        add_weights(node, profile.experts, true, mesh, all[i]);
      }
    }
    return all;
  });
}

// A step is the slowest stage's micro-batches, the pipeline's filling and draining, and what the
// last backward pass does not hide of the gradients' sum.
double Estimator::seconds(const LayoutChoice& choice) {
  const std::vector<PassCost>& passes = pass_costs(choice);
  const std::vector<WeightCost>& weights = weight_costs(choice.mesh);
  const double microbatches = real(microbatches_of(choice));
  const TransferCost hop = choice.stages() == 1
                               ? TransferCost()
                               : costs_.transfer(kF32Bytes * real(tokens_of(choice) * spec_.hidden),
                                                 costs_.next_stage(choice.mesh));
  const double hops = real((config_.trains() ? 2 : 1) * choice.chunks);
  double slowest = 0, slowest_pass = 0, all_passes = 0, stalls = 0, closing = 0;
  for (const Stage& stage : stages_of(choice)) {
    PassCost pass;
    TransferCost sent = hop * hops, fsdp, reduction, all_gather;
    double update = 0;
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const double count = stage.pieces[i];
      pass.compute += count * passes[i].compute;
      pass.weight_gradients += count * passes[i].weight_gradients;
      pass.all_to_all += passes[i].all_to_all * count;
      fsdp += weights[i].each_pass * count;
      reduction += weights[i].reduction * count;
      all_gather += weights[i].all_gather * count;
      update += count * weights[i].update;
    }
    (sent += fsdp) += pass.all_to_all;
    // Transfers never line up with what should hide them, so part of the shorter always shows.
    constexpr double kUnhidden = 0.2;
    pass.compute += sent.processor + kUnhidden * std::min(pass.compute, fsdp.link());
    const double link = sent.link(), all_to_all = pass.all_to_all.link();
    // A delayed weight gradient hides up to one of a layer's four all-to-alls.
    const double hidden = choice.zero_bubble ? 0 : std::min(all_to_all / 4, pass.weight_gradients);
    const double alone = std::max(pass.compute + all_to_all - hidden, link);
    const double paired = choice.overlap
                              ? std::min(std::max(pass.compute, link) +
                                             kUnhidden * std::min(pass.compute, all_to_all),
                                         alone)
                              : alone;
    const double exposed = std::max(reduction.link() - pass.compute / 2, 0.0) + reduction.processor;
    slowest = std::max(slowest, (microbatches - 1) * paired + alone + exposed);
    const double in_bubble =
        choice.zero_bubble ? std::max(alone - 2 * pass.weight_gradients, alone / 3) : alone;
    slowest_pass = std::max(slowest_pass, in_bubble);
    all_passes += real(stage.alike) * in_bubble;
    // A layer's gradients wait for the buffer of the layer before, which holds up earlier stages.
    if (stage.first > 0 && stage.blocks > 1 && !choice.zero_bubble) {
      stalls += real(stage.alike) *
                std::max(reduction.link() * (1 - 1 / stage.blocks) - pass.compute / 2, 0.0);
    }
    closing = std::max(closing, update + all_gather.processor +
                                    exposed_all_gather(all_gather.link(), pass.compute));
  }
  // ZB-H1 fills the bubble with other micro-batches' weight gradients, so it needs enough of them.
  // Pairs of passes wait for two neighbours.
  const double unfilled = choice.zero_bubble
                              ? std::clamp(real(choice.stages()) / microbatches, 1.0, 2.0)
                          : choice.overlap ? 1.5
                                           : 1;
  const double bubble = (unfilled * (all_passes - slowest_pass) + stalls) / real(choice.chunks) +
                        2 * real(choice.stages() - 1) * hop.link();
  const double sequences = microbatches * real(choice.microbatch * choice.data_parallel_size());
  return (slowest + bubble + closing) * real(config_.batch) / sequences;
}

const Estimator::Probe& Estimator::probe(const Remat& remat) {
  return remembered(probes_, {remat.save_factor, remat.layers}, [&] {
    PlannerConfig alone = config_;
    alone.parallel = {};
    alone.batch = config_.microbatch;
    const auto plan =
        plan_choice({.microbatch = config_.microbatch, .remat = remat}, alone, spec_, resources_);
    const ArenaSizes& sizes = plan->first_arenas();
    const double tokens = real(config_.microbatch * config_.longest_sequence());
    return Probe{real(sizes.saved) / tokens, real(sizes.transient) / tokens,
                 real(plan->fullest().buffers)};
  });
}

double Estimator::working_bytes(const Stage& stage, const LayoutChoice& choice) {
  const Probe& one = probe(choice.remat);
  const double tokens = real(tokens_of(choice));
  // Under expert parallelism a block keeps the rows that arrive, and has buffers for both ways.
  const TokenLoad load = load_of(choice);
  const double row = real(spec_.hidden * size_of(config_.precision));
  const double arrived = std::max(real(load.tokens) - tokens, 0.0) * row;
  const double block = tokens * one.saved / real(spec_.blocks()) +
                       (choice.remat.layers || !config_.trains() ? 0 : arrived);
  const double transient = tokens * one.transient + 2 * real(load.sent) * row + 3 * arrived;
  // A pass also holds the residual stream, and in a pipeline room for its gradient.
  const double streams = choice.stages() > 1 ? 2 * kF32Bytes * real(spec_.hidden) * tokens : 0;
  const double saved = stage.blocks_in_chunk * block + streams;
  if (!config_.trains()) return one.fixed + saved + transient;

  const Index microbatches = microbatches_of(choice);
  if (choice.zero_bubble) {  // A delayed weight gradient keeps its block's temporaries.
    return one.fixed + real(std::min(microbatches, choice.stages())) * saved +
           real(std::min(microbatches, stage.first + stage.alike)) * stage.blocks * transient;
  }
  const Pipeline pipeline{
      .stages = choice.stages(), .chunks = choice.chunks, .overlap = choice.overlap};
  const Index in_flight = std::min(warm_up_passes(pipeline, stage.first, microbatches) + 1,
                                   microbatches * choice.chunks);
  return one.fixed + real(in_flight) * saved + (choice.overlap ? 2 : 1) * transient;
}

MemoryEstimate Estimator::memory(const LayoutChoice& choice) {
  const std::vector<WeightCost>& weights = weight_costs(choice.mesh);
  MemoryEstimate fullest;
  for (const Stage& stage : stages_of(choice)) {
    MemoryEstimate own{real(resources_.process_bytes()), working_bytes(stage, choice)};
    decltype(WeightCost::buffers) buffers{};
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      if (stage.pieces[i] == 0) continue;
      own.state += stage.pieces[i] * weights[i].bytes;
      for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer)
        buffers[buffer] = std::max(buffers[buffer], weights[i].buffers[buffer]);
    }
    for (const double bytes : buffers) own.state += bytes;
    // On one stage, a tied head adds only a gradient to the embedding.
    if (spec_.tied_embeddings && choice.stages() == 1)
      own.state -= (weights.front().bytes - weights.front().gradient_bytes);
    if (own.total() > fullest.total()) fullest = own;
  }
  return fullest;
}

}  // namespace turnout
