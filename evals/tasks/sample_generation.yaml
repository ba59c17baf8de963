task: sample_generation
tag: sample
dataset_path: json
dataset_kwargs:
  data_files:
    test: evals/tasks/sample.jsonl
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: "{{choices[answer]}}"
target_delimiter: ""
generation_kwargs: {until: ["\n", "."], max_gen_toks: 12, do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
