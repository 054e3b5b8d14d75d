import pytest

from builder.assemble.links import link_layer
from builder.assemble.steps import LinkLibraries, image_steps
from builder.loader.contents import read_contents
from builder.matrix.recipe import recipe_of
from builder.oci.image import make_image
from builder.oci.layout import LocalStore
from tests.support.layers import Symlink
from tests.support.small_images import small_image
from tests.support.training_images import SITE


@pytest.mark.parametrize(("cuda", "folder"), [("13.0", "cu13"), ("12.8", "cuda_runtime")])
def test_efa_finds_libcudart_by_the_name_that_it_opens(cli, project, cuda, folder):
    cli("lock")
    lock = project.lock()
    project.write({"efa": "1.50.0"}, [{"torch": "2.14.1", "cuda": cuda}])
    [step] = [each for each in image_steps(recipe_of(project.matrix.cells[0]), lock) if isinstance(each, LinkLibraries)]
    runtime = f"{SITE}/nvidia/{folder}/lib/libcudart.so.{cuda[:2]}"
    plugin = {"/opt/amazon/ofi-nccl/lib": Symlink("lib64"), "/opt/amazon/ofi-nccl/lib64/libnccl-net.so": ""}
    below = small_image({runtime: "", **plugin})
    layers = [*below.layers, link_layer(step, below)]
    files = read_contents(make_image(LocalStore(), below.config, layers)).files
    assert files.real_path("/opt/amazon/ofi-nccl/lib/libcudart.so") == runtime
    assert files.find("/opt/amazon/ofi-nccl/lib/libnccl-net.so")
