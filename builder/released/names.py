"""Where each public name of an earlier release is now. The rows are sorted by the old place.

A row maps a module to a module, `module:name` to `module:name`, or `module:Class.member` to a function or property.
"""

MOVED = {
    "builder.audit.job": "builder.audit.simulation",
    "builder.audit.job:Job": "builder.audit.simulation:Simulation",
    "builder.audit.launchers:Container": "builder.audit.launchers:Launched",
    "builder.audit.report:Place": "builder.audit.report:AuditedNode",
    "builder.audit.report:Report": "builder.audit.report:AuditReport",
    "builder.explain.scanning:Place": "builder.explain.scanning:Position",
    "builder.export.step": "builder.export.exporter",
    "builder.loader.elf_layout:Tag": "builder.loader.elf_layout:DynamicTag",
    "builder.loader.platform": "builder.loader.abi",
    "builder.loader.platform:Platform": "builder.loader.abi:Abi",
    "builder.loader.platform:platform_of": "builder.loader.abi:abi_of",
    "builder.matrix.model:Matrix.cell_folder": "builder.released.matrix:cell_folder",
    "builder.matrix.model:Matrix.folder": "builder.released.matrix:folder",
    "builder.matrix.model:Matrix.reference": "builder.released.matrix:reference",
    "builder.matrix.model:Matrix.repository": "builder.released.matrix:repository",
    "builder.matrix.model:Matrix.work_folder": "builder.released.matrix:work_folder",
    "builder.matrix.requests:Request": "builder.matrix.requests:PackageRequest",
    "builder.matrix.requirements:Requests": "builder.matrix.requirements:PackageRequests",
    "builder.oci.entries:Entry": "builder.oci.entries:TarEntry",
    "builder.oci.entries:Member": "builder.oci.entries:TarMember",
    "builder.oci.rewrite:Change": "builder.oci.rewrite:Edit",
    "builder.publish.step": "builder.publish.publisher",
    "builder.runners.step": "builder.runners.selftest",
    "builder.wheels.uv:Platform": "builder.wheels.uv:PythonTarget",
    "builder.workflow:Job": "builder.workflow:WorkflowJob",
}
