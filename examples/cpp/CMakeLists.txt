# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where turnout is installed>
cmake_minimum_required(VERSION 3.25)
project(turnout_example LANGUAGES CXX)

find_package(turnout 0.1 REQUIRED)
add_executable(train_and_sample train_and_sample.cpp)
target_link_libraries(train_and_sample PRIVATE turnout::turnout)
