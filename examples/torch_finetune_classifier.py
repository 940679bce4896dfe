"""Fine-tunes MiniLM to tell questions about the weather from those about food."""

import torch
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WEATHER = ["Will it rain today?", "How cold is it outside?", "Is a storm coming?", "Is it sunny?"]
FOOD = ["What is for dinner?", "How long do I boil an egg?", "Is the soup ready?", "Any cake left?"]

torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
net = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).train()
compiled = torch.compile(net, backend="opweld", options={"fallback": False})
optimiser = torch.optim.AdamW(net.parameters(), 1e-4)

batch = tokenizer(WEATHER + FOOD, padding=True, return_tensors="pt")
labels = torch.tensor([0] * len(WEATHER) + [1] * len(FOOD))
for step in range(20):
    optimiser.zero_grad()
    loss = compiled(**batch, labels=labels).loss
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")

unseen = tokenizer(
    ["Will it snow tonight?", "Is the pasta cooked?"], padding=True, return_tensors="pt"
)
assert net.eval()(**unseen).logits.argmax(-1).tolist() == [0, 1]
