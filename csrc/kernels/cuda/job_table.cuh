// Lets one launch serve many parameters. Their descriptions are a kernel parameter, which needs no
// copy to the device and is captured with the launch.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "csrc/kernels/cuda/launch.cuh"

namespace torchlot::cuda {

// Jobs whose tasks are numbered consecutively. `capacity` is a power of two.
template <typename Job, int capacity>
struct JobTable {
  std::array<Job, capacity> jobs;
  std::array<int64_t, capacity> first_tasks;
  int job_count;
  int64_t task_count;
  // The totals of the earlier tables of the same call.
  int64_t earlier_jobs;
  int64_t earlier_tasks;

  [[nodiscard]] __device__ int find_job(int64_t task) const {
    int index = 0;
    for (int step = capacity / 2; step > 0; step /= 2) {
      index += index + step < job_count && first_tasks[index + step] <= task ? step : 0;
    }
    return index;
  }

  // Calls `body(table)` for each full table, and for the remainder.
  template <typename CountTasks, typename Body>
  static void for_each_table(std::span<const Job> jobs, const CountTasks& count_tasks,
                             const Body& body) {
    JobTable table{};
    for (const Job& job : jobs) {
      table.jobs[table.job_count] = job;
      table.first_tasks[table.job_count++] = table.task_count;
      table.task_count += count_tasks(job);
      if (table.job_count == capacity || &job == &jobs.back()) {
        body(table);
        table.earlier_jobs += std::exchange(table.job_count, 0);
        table.earlier_tasks += std::exchange(table.task_count, 0);
      }
    }
  }
};

}  // namespace torchlot::cuda
