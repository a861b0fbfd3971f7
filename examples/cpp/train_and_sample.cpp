// Trains the default model on a text file, and prints a sample: train_and_sample TEXT OUT STEPS

#include <turnout/turnout.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::cerr << "usage: train_and_sample TEXT OUT STEPS\n";
    return 2;
  }
  const auto print_loss = [](const turnout::StepReport& report) {
    std::cout << "step " << report.step << ": loss " << report.loss << '\n';
  };
  const turnout::TrainResult result = turnout::train(
      {{"data", argv[1]}, {"out", argv[2]}, {"steps", argv[3]}}, {.on_step = print_loss});

  turnout::generate({.model = result.model, .prompt = "The ", .tokens = 80},
                    [](std::int64_t byte) { std::cout << static_cast<char>(byte); });
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
