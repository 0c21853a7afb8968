"""Computes turns. This is the only part of the engine that touches the model and its caches."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from heedful.model.cache import Cache
from heedful.model.lm import LanguageModel
from heedful.model.sight import Sight
from heedful.serve.engine.job import Job
from heedful.serve.engine.results import Attended, Token
from heedful.serve.engine.sampling import LOWEST_LOGPROB, Sampler
from heedful.serve.engine.scheduler import Chunking, Turn

CHUNKING = {
    "cpu": Chunking(least=64, most=256, area=2**20),  # larger chunks gain little, and hold up other streams
    "cuda": Chunking(least=1024, most=16384, area=2**29),  # a turn's launches cost the same whatever its size
}
CPU_BUDGET = 4 * 2**30  # bytes
LOGITS_AT_ONCE = 2**22  # while scoring a prompt


def default_budget(device: torch.device) -> int:
    """Bytes for caches: half of a GPU's free memory, which leaves the rest to prefill and maps."""
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else CPU_BUDGET


class Runner:
    def __init__(self, model: LanguageModel, evict: bool) -> None:
        self._model, self._evict, self._device = model, evict, model.device
        self._gpu = self._device if self._device.type == "cuda" else -1  # -1 leaves CUDA alone
        self._states: dict[Job, tuple[Cache, Sampler]] = {}
        self.chunking = CHUNKING[self._device.type]

    @property
    def token_bytes(self) -> int:
        """What a token takes in the cache until it is evicted: by layer, K and V, its history and its position."""
        config = self._model.config
        histories = {"softmax": 0, "selective": 1, "dilution": config.heads}
        kv = 2 * config.key_heads * config.head_dim * self._model.dtype.itemsize
        return sum(kv + 4 * histories[config.operator(layer)] + 8 for layer in range(config.layers))

    def run(self, turn: Turn) -> Token | None:
        """Feed the turn's tokens to the model, and choose the next one if the turn samples."""
        job = turn.job
        if job not in self._states:
            cache = self._model.new_cache(job.max_length, evict=self._evict)
            self._states[job] = cache, Sampler(job.options, job.prompt, job.seed)
        cache, sampler = self._states[job]
        with torch.inference_mode(), torch.cuda.device(self._gpu):  # Triton launches on the thread's device
            gaze = _Gaze(job.fed + 1, self._device) if turn.samples and job.options.attention else None
            features = self._model.features(torch.tensor([turn.ids], device=self._device), cache, observer=gaze)[0]
            if job.options.decoder_input_details:
                job.prompt_logprobs += self._score(features, job.prompt[job.fed + 1 : cache.length + 1])
            token = sampler.choose(self._model.logits(features[-1]).cpu().float().numpy()) if turn.samples else None
            if token and gaze:
                token.attention = gaze.top(job.options.attention)
            if turn.evicts:
                cache.evict()
        job.fed, job.kept = cache.length, cache.kept
        return token

    def free(self, job: Job) -> None:
        self._states.pop(job, None)

    def check(self) -> None:
        """Raise if the device is broken. After some CUDA errors, nothing more will run in this process."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _score(self, features: Tensor, targets: list[int]) -> list[float]:
        """The log probability of targets[i] after features[i], a few rows of logits at a time."""
        rows = max(LOGITS_AT_ONCE // self._model.config.vocab_size, 1)
        logprobs: list[float] = []
        for first in range(0, len(targets), rows):
            wanted = torch.tensor(targets[first : first + rows], device=self._device)
            logits = self._model.logits(features[first : first + len(wanted)]).float()
            logprobs += cross_entropy(logits, wanted, reduction="none").neg().clamp(min=LOWEST_LOGPROB).tolist()
        return logprobs


class _Gaze:
    """An observer of one query, which sums its weights by original position. Evicted keys get none."""

    def __init__(self, length: int, device: torch.device) -> None:
        self._sums, self._layers = torch.zeros(length, device=device), 0

    def __call__(self, sight: Sight) -> None:
        self._sums.index_add_(0, sight.positions, sight.weights()[0, :, 0].mean(0).float())
        self._layers += 1

    def top(self, count: int) -> Attended:
        weights, positions = self._sums.topk(min(count, len(self._sums)))
        return Attended(positions.tolist(), (weights / self._layers).tolist())
