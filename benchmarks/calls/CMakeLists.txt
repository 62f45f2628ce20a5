cmake_minimum_required(VERSION 4.4)
project(torchlot_calls LANGUAGES CXX)

find_package(torchlot REQUIRED)
add_executable(calls calls.cpp)
target_link_libraries(calls PRIVATE torchlot::torchlot)
