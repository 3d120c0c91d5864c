from horovod.common import basics as basics
from horovod.common import elastic as elastic
from horovod.common import exceptions as exceptions
from horovod.common import process_sets as process_sets
from horovod.common import util as util
