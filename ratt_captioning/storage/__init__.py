"""What a run stores: its folder, that folder's name, and the forms that earlier versions wrote."""
