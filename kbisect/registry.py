"""Every workload and every analysis. Analyses run in this order."""

from kbisect.analyses.compiler.parent import GraphCaches, Locator
from kbisect.analyses.culprit_kernels import KernelsOfACulprit
from kbisect.analyses.diagnose import EachKernelAlone
from kbisect.analyses.divergence.parent import FirstDivergenceFinder
from kbisect.analyses.kernels.parent import KernelChecker
from kbisect.analyses.late_step import LateStep, SampleShrinker
from kbisect.analyses.patcher import PatcherControl
from kbisect.analyses.sanitize.parent import Sanitizer
from kbisect.analyses.shadow.parent import ShadowRun
from kbisect.analyses.shrink.parent import Shrinker
from kbisect.engine.parts import Analysis, Workload
from kbisect.workloads.autokernel.parent import Workspace
from kbisect.workloads.cuda.parent import CudaKernels
from kbisect.workloads.hunt_file.parent import DemoHunt, HuntFile
from kbisect.workloads.kernelbench.parent import Solutions
from kbisect.workloads.monitor.parent import MonitoredCommand
from kbisect.workloads.ordered.parent import OrderedCommand, OrderedHuntFile
from kbisect.workloads.pair.parent import CommandPair
from kbisect.workloads.script.parent import Command

WORKLOADS: list[type[Workload]] = [
    HuntFile,
    DemoHunt,
    Command,
    Solutions,
    Workspace,
    CudaKernels,
    OrderedHuntFile,
    OrderedCommand,
    CommandPair,
    MonitoredCommand,
]
ANALYSES: list[type[Analysis]] = [
    LateStep,
    FirstDivergenceFinder,
    ShadowRun,
    KernelChecker,
    KernelsOfACulprit,
    PatcherControl,
    EachKernelAlone,
    Sanitizer,
    GraphCaches,
    Locator,
    Shrinker,
    SampleShrinker,
]
