<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="torch2.14.1-cu130-py311" tests="18" failures="0" skipped="3">
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="driver" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="devices" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="collectives" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="mpi" time="0.00">
      <skipped message="not-applicable: mpi &lt;not-applicable&gt;" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="fsdp" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="sampler" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="eval" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="compile" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cuda" name="user" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="driver" time="0.00">
      <skipped message="not-applicable: driver &lt;not-applicable&gt;" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="devices" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="collectives" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="mpi" time="0.00">
      <skipped message="not-applicable: mpi &lt;not-applicable&gt;" />
    </testcase>
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="fsdp" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="sampler" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="eval" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="compile" time="0.00" />
    <testcase classname="torch2.14.1-cu130-py311.cpu" name="user" time="0.00" />
  </testsuite>
</testsuites>