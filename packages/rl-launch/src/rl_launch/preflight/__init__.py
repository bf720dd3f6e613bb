"""All that is read and checked before a worker is started."""

from rl_launch.preflight.backends import check_backends as check_backends
from rl_launch.preflight.backends import check_layouts as check_layouts
from rl_launch.preflight.branch import Branch as Branch
from rl_launch.preflight.branch import plan_branch as plan_branch
from rl_launch.preflight.inputs import RunInputs as RunInputs
from rl_launch.preflight.inputs import open_inputs as open_inputs
from rl_launch.preflight.inputs import read_inputs as read_inputs
from rl_launch.preflight.models import naming_role as naming_role
from rl_launch.preflight.models import with_encoder as with_encoder
from rl_launch.preflight.models import with_media as with_media
