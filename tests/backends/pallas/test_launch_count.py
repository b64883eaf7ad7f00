"""These tests cover the parts of `bench.gpu_compile` that need no GPU compiler."""

import pytest

from bench import gpu_compile

HLO = """HloModule jit_advance

%fused (x: f32[4]) -> f32[4] {
  ROOT %inner = f32[4]{0} copy(%x)
}

%short (x: f32[4]) -> f32[4] {
  ROOT %same = f32[4]{0} bitcast(%x), metadata={op_name="a copy(x)"}
}

%long (x: f32[4]) -> f32[4] {
  %a = f32[4]{0} copy(%x)
  ROOT %b = f32[4]{0} fusion(%a), kind=kLoop, calls=%fused
}

%step (x: (s32[], f32[4])) -> (s32[], f32[4]) {
  %kernel = (s32[], /*index=1*/f32[4]{0}) custom-call(%x), custom_call_target="triton"
  ROOT %either = f32[4]{0} conditional(%p, %x, %x), branch_computations={%short, %long}
}

%iteration (x: f32[4]) -> f32[4] {
  %rollout = f32[4]{0} while(%x), condition=%long, body=%step, backend_config={"known_trip_count":{"n":"10"}}
  ROOT %sorted = f32[4]{0} sort(%rollout), to_apply=%long
}

ENTRY %main.1 (x: f32[4]) -> f32[4] {
  %first = f32[4]{0} copy(%x)
  ROOT %dispatch = f32[4]{0} while(%first), condition=%long, body=%iteration
}
"""


def test_loops_count_by_their_trips_and_conditionals_by_their_longest_branch():
    assert gpu_compile.count_launches(HLO) == 1 + 10 * (1 + 2) + 1


@pytest.mark.parametrize(
    ("launches", "shared_kib", "complaint"),
    [(500, 99, None), (501, 99, "501 launches, and the limit is 500"), (500, 100, "100 of 99 KiB")],
)
def test_the_command_fails_past_either_limit(monkeypatch, capsys, launches, shared_kib, complaint):
    figures = gpu_compile.Figures(launches, 1024 * shared_kib, 0)
    monkeypatch.setattr(gpu_compile, "has_gpu_compiler", lambda: True)
    monkeypatch.setattr(gpu_compile.common, "in_fresh_process", lambda *_: ("resident", figures))
    assert gpu_compile.main(["--gpus", "4090", "--max-launches", "500"]) == (1 if complaint else 0)
    assert (complaint or "") in capsys.readouterr().err


def test_images_and_memory_are_compiled_with_xla_alone(monkeypatch, capsys):
    compiled = []

    def measure(_, gpu, workload, kernels, overrides):
        compiled.append((workload, kernels))
        return kernels, gpu_compile.Figures(1, 0, 0)

    monkeypatch.setattr(gpu_compile, "has_gpu_compiler", lambda: True)
    monkeypatch.setattr(gpu_compile.common, "in_fresh_process", measure)
    assert gpu_compile.main(["--gpus", "h100", "--workloads", "wide,image,recurrent"]) == 0
    assert compiled == [("wide", "fused"), ("wide", "xla"), ("image", "xla"), ("recurrent", "xla")]
    with pytest.raises(SystemExit):
        gpu_compile.main(["--workloads", "image", "--kernels", "fused"])
    assert "the fused kernels cannot run image" in capsys.readouterr().err
