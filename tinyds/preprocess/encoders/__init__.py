"""Encoders turn documents into the tokens of each split. One writer stores them, whatever the encoder."""
