cmake_minimum_required(VERSION 4.4)
project(torchlot_example LANGUAGES CXX)

find_package(torchlot 0.1 REQUIRED)

foreach(program train predict)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE torchlot::torchlot)
endforeach()
