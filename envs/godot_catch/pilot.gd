## Plays courts with a policy that `ppo-jax export RUN -o FILE.gd` wrote.
extends RefCounted

const Court := preload("res://court.gd")

var policy: GDScript
var reward := 0.0
var episodes := 0

var _memories := {}  # by court, if the policy has a memory


func _init(path: String) -> void:
	policy = load(path)


func decide(court: Court) -> void:
	reward += court.reward
	if court.done:
		episodes += 1
		_memories.erase(court)
	court.begin_decision()

	var inputs: Dictionary = policy.blank_inputs()
	inputs.obs = court.observe()
	if court in _memories:
		inputs.memory = _memories[court]
	if policy.SAMPLE:
		for i in inputs.random_uniform.size():
			inputs.random_uniform[i] = randf()
		for i in inputs.random_normal.size():
			inputs.random_normal[i] = randfn(0.0, 1.0)

	var outputs: Dictionary = policy.act(inputs)
	var action := "sampled_action" if policy.SAMPLE else "action"
	court.move = outputs[action + ".move"][0]
	court.shield = outputs[action + ".shield"][0] > 0
	if "next_memory" in outputs:
		_memories[court] = outputs.next_memory
