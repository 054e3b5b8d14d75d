import pytest

from builder.engine.docker.containers import container
from builder.engine.docker.images import load_image
from tests.stack.helpers import add_pure_package, add_real_pip, built_from_dockerfile, make_sdist, write_files
from tests.support.projects import CELL
from tests.support.wheels import make_wheel, repack_installed

SURVEY = """
    pip list --format=freeze; python -c 'import ext; print(ext.SEEN["TORCH_CUDA_ARCH_LIST"], ext.SEEN["FLAVOUR"])'
    python -c 'import pure; print(pure.SEEN)'
    train; stat -c '%n %F %a' /bin /tmp /root; find /app /root/note /tmp/note -printf '%p %y %m %l\\n' | sort
"""


@pytest.mark.engine
@pytest.mark.stack
def test_files_paths_and_source_builds_equal_the_dockerfiles(cli, buildable, engine, system, tool):
    add_real_pip(buildable)
    repack_installed(buildable.wheels, "uv")
    make_sdist(buildable.wheels, "ext", "1.0")
    local = make_wheel(buildable.folder / "our wheels", "local", "1.0", {"local.py": ""})
    odd = "odd $name [1] 'é'.txt"
    files = {"src/a.py": "", "src/skip.log": "", "train": "#!/bin/sh\necho trained", odd: ""}
    write_files(buildable.folder, files | {".dockerignore": "**/*.log"})
    for name in files:
        (buildable.folder / name).chmod(0o755 if name == "train" else 0o644)
    pure = add_pure_package(buildable)
    settings = pure | {
        "packages": [f"./our wheels/{local.name}", *pure["packages"]],
        "source": ["ext"],
        "build_env": pure["build_env"] | {"FLAVOUR": 'a "$b"'},
        "files": {"/app": "src", "/bin/train": "train", "/root/note": odd, "/tmp/note": odd, f"/app/{odd}": odd},
    }
    buildable.write(settings, pools={"g5": {"gpu": "A10G", "driver": "580"}})
    cli("build")

    def survey(image_id):
        with container(engine, image_id, ["sh", "-ec", SURVEY]) as created:
            ending = created.run(60)
        assert ending.exit_code == 0, ending.stderr
        return ending.stdout

    ours = survey(load_image(engine, buildable.image()))
    write_files(buildable.folder, {"token": pure["build_env"]["HUB_TOKEN"]})
    with built_from_dockerfile(engine, tool, system, buildable, CELL, "--secret=id=HUB_TOKEN,src=token") as name:
        assert survey(name) == ours
    assert {"local==1.0", '8.6 a "$b"', "trained", "/bin symbolic link 777", "/tmp directory 1777"} <= {
        *ours.split("\n")
    }
