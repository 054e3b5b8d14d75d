<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="torch2.14.1-cu130-py311" tests="1" failures="1" skipped="0">
    <testcase classname="torch2.14.1-cu130-py311" name="run">
      <failure message="it ended with exit code 139 and no result: Segmentation fault" />
    </testcase>
  </testsuite>
</testsuites>