<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f" tests="9" failures="1" skipped="1">
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="driver" time="0.00" />
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="devices" time="0.00" />
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="collectives" time="0.00" />
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="mpi" time="0.00">
      <skipped message="not-applicable: mpi &lt;not-applicable&gt;" />
    </testcase>
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="fsdp" time="0.00">
      <failure type="fsdp-mismatch" message="fsdp &lt;failed&gt;" />
    </testcase>
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="sampler" time="0.00" />
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="eval" time="0.00" />
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="compile" time="0.00" />
    <testcase classname="oci:../plain/staging@sha256:8e2373c009f77e6e8ff5cd969e52fe29e452170e50583da1013a91cfd7e56b6f.cuda" name="user" time="0.00" />
  </testsuite>
</testsuites>