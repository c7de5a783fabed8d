"""
Wrong labels under a fine-tuned transformer
===========================================

LoRA adapters on all-MiniLM-L6-v2 learn to sort short messages. The rows are dicts of tokens, which
``collate_fn`` pads. This needs ``transformers`` and ``peft``, and downloads 90 MB.
"""

from itertools import product

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from memorable import MemorableNet, find_label_issues

starts = ["Help with", "A question about", "I need to ask about", "What should I do about"]
topics = {
    "card": ["my lost card", "a stolen card", "the expired card", "my blocked card"],
    "loan": ["a new loan", "my mortgage", "borrowing money", "the loan's interest"],
    "login": ["my password", "signing in", "a locked account", "the login code"],
}
texts = [f"{a} {b}" for ends in topics.values() for a, b in product(starts, ends)]
labels = [topic for topic in topics for _ in range(16)]
labels[3] = "loan"  # a wrong label

name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
module = AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
module = get_peft_model(module, LoraConfig(r=2, task_type="SEQ_CLS"))
model = MemorableNet(module, collate_fn=DataCollatorWithPadding(tokenizer), random_state=0)
model.set_params(prior_mean="initial", max_epochs=40, lr=0.01).fit(tokenizer(texts), labels)

issues = find_label_issues(model).head(3)
print(issues.assign(text=[texts[row] for row in issues.row])[["text", "given_label", "verdict"]])
