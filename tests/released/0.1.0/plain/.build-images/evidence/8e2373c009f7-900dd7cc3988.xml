<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="torch2.14.1-cu130-py311" tests="9" failures="1" skipped="7">
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="driver" time="0.29" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="devices" time="4.65">
      <failure type="gpu-fault" message="rank 0 on vm: AcceleratorError: CUDA error: out of memory Search for `cudaErrorMemoryAllocation' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html for more information. CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be incorrect. For debugging consider passing CUDA_LAUNCH_BLOCKING=1 Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions." />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="collectives" time="0.00">
      <skipped message="skipped: devices failed" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="mpi" time="0.00">
      <skipped message="skipped: not selected with --only" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="fsdp" time="0.00">
      <skipped message="skipped: devices failed" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="sampler" time="0.00">
      <skipped message="skipped: not selected with --only" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="eval" time="0.00">
      <skipped message="skipped: not selected with --only" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="compile" time="0.00">
      <skipped message="skipped: not selected with --only" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="user" time="0.00">
      <skipped message="skipped: not selected with --only" />
    </testcase>
  </testsuite>
</testsuites>