"""Declassiflow's figures as machine code, with the answers that its text gives. An outer fence stands for one in B1."""

import stanch
from tests.analyses.sni.example import Example


def test_figure_1_an_early_exit_exposes_an_intermediate_state():
    example = Example("""
        B1: lfence
            mov rax, [rdi]
            mov rdx, [rsi]
            mov ecx, 10
        B2: imul rax, rdx
            rol rax, 17
            dec ecx
            jnz B2
        B3: transmit rax        # leaks
            ret
    """)
    example.assert_marked_lines_leak()
    assert example.fences() == {"B3"}
    assert not stanch.check(example.built.path, spectre="sct", timing="off", jobs=1).files[0].findings


def test_figure_2_one_protection_before_the_loop_serves_both_transmitters():
    example = Example("""
        B1: test esi, esi
            jz B3
        B2: transmit rdi
            dec esi
            jnz B2
        B3: transmit rdi
            ret
    """)
    assert example.frontier("rdi@B1") == {"B1"}
    assert example.fences() == {"outer"}


FIGURE_3 = """
    B1: mov rax, [rdi]
        mov rdx, [rdi + 8]
        mov r8, [rdi + 16]
    T:  test esi, esi
        jz B3
    B2: lea rcx, [rdx + rdx * 2]
    X:  transmit rcx
        {second}
    Y:  jmp B3
    B3: transmit rax
        ret
"""


def test_figure_3a_knowledge_flows_through_a_phi_and_an_equation():
    example = Example(FIGURE_3.format(second="add rax, 1"))
    values = {"b1": "rax@T", "b2": "rax@Y", "b3": "rax@B3", "x1": "rdx@T", "x2": "rcx@X"}
    assert example.known_on("B1", "B3", values) == {"b1", "b2", "b3"}
    assert example.known_on("B1", "B2", values) == example.known_on("B2", "B3", values) == set(values)
    frontiers = {key: example.frontier(name) for key, name in values.items()}
    assert frontiers == {"b1": {"B1"}, "b2": {"B1"}, "b3": {"B1"}, "x1": {"B2"}, "x2": {"B2"}}


def test_figure_3b_unrelated_values_at_a_phi_are_not_known_earlier():
    example = Example(FIGURE_3.format(second="mov rax, r8"))
    values = {"a1": "rax@T", "a2": "rax@Y", "a3": "rax@B3", "x1": "rdx@T", "x2": "rcx@X"}
    assert example.known_on("B1", "B3", values) == {"a1"}
    assert example.known_on("B1", "B2", values) == example.known_on("B2", "B3", values) == {"a2", "x1", "x2"}
    frontiers = {key: example.frontier(name) for key, name in values.items()}
    assert frontiers == {"a1": set(), "a2": {"B2"}, "a3": {"B3"}, "x1": {"B2"}, "x2": {"B2"}}


FIGURE_4 = """
    B1: test esi, esi
        jz B3
    B2: transmit rdi
    B3: test esi, esi
        jnz B5
    B4: transmit rdi
    B5: ret
"""


def test_figure_4_data_flow_alone_misses_that_the_branches_are_correlated():
    example = Example(FIGURE_4, symbolic=False)
    assert example.known_on("B1", "B3", {"x": "rdi@B1"}) == set()
    assert example.frontier("rdi@B1") == {"B2", "B4"}


def test_figure_4_the_symbolic_step_moves_the_frontier_to_the_entry():
    example = Example(FIGURE_4, symbolic=True)
    assert example.known_on("B1", "B3", {"x": "rdi@B1"}) == {"x"}
    assert "B1" in example.frontier("rdi@B1")


def test_figure_5_knowledge_is_carried_round_a_loop_by_induction():
    text = """
        B1: {first}
            mov ecx, 10
        B2: add rdi, 1
            dec ecx
            jnz B2
        B3: mov rax, rdi
            ret
    """
    assert Example(text.format(first="transmit rdi")).known_on("B2", "B3", {"x2": "rdi@B3"}) == {"x2"}
    assert Example(text.format(first="nop")).known_on("B2", "B3", {"x2": "rdi@B3"}) == set()


def test_figure_10_pseudo_transmitters_are_enforced_by_their_caller_in_one_place():
    leaking_both = "{}: transmit rdi\n transmit rsi\n ret\n"
    example = Example(
        """
        B1: mov rdi, r8
        X:  call first
            add rsi, 16
            mov ecx, 9
        B2: call second
            call third
            add rsi, 16
        Y:  dec ecx
            jnz B2
        B3: call first
            ret
        """
        + "".join(map(leaking_both.format, ("first", "second", "third")))
    )
    for value in ("rdi@X", "rsi@X", "rsi@B2", "rsi@Y"):
        assert example.frontier(value) == {"B1"}
    assert example.fences() == {"outer"}


FIGURE_11 = """
    B1: cmp rsi, 2
        jl B5
    B2: xor eax, eax
        cmp rax, rsi
        jge B4
    B3: transmit rdi+rax
        add rax, 1
        cmp rax, rsi
        jl B3
    B4: nop
    B5: ret
"""


def test_figure_11_data_flow_alone_leaves_the_frontier_in_the_loop():
    assert Example(FIGURE_11, symbolic=False).frontier("rdi@B1") == {"B3"}


def test_figure_11_the_symbolic_step_leaves_one_fence_after_the_length_check():
    example = Example(FIGURE_11)
    assert example.frontier("rdi@B1") == example.frontier("rsi@B1") == {"B2"}
    assert example.fences() == {"outer", "B2"}
