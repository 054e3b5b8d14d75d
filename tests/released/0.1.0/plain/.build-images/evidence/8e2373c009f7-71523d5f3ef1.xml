<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="torch2.14.1-cu130-py311" tests="18" failures="0" skipped="7">
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="driver" time="0.37" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="devices" time="4.85" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="collectives" time="0.69" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="mpi" time="0.00">
      <skipped message="not-applicable: the ranks were not started by mpirun, or by srun with --mpi" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="fsdp" time="7.56" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="sampler" time="0.04" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="eval" time="0.66" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="compile" time="6.27" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="user" time="0.00">
      <skipped message="not-applicable: no --import or --command was given" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="driver" time="0.00">
      <skipped message="not-applicable: the CUDA rank covers it" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="devices" time="0.00">
      <skipped message="not-applicable: the CUDA rank covers it" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="collectives" time="3.53" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="mpi" time="0.00">
      <skipped message="not-applicable: the CUDA rank covers it" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="fsdp" time="5.86" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="sampler" time="0.04" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="eval" time="4.35" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="compile" time="0.00">
      <skipped message="not-applicable: the CUDA rank covers it" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="user" time="0.00">
      <skipped message="not-applicable: the CUDA rank covers it" />
    </testcase>
  </testsuite>
</testsuites>